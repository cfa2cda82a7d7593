"""Starts as NeMo's own script does, which is not in its wheel: NeMo is imported first, and nemo_fim never."""

from nemo.collections.nlp.models.language_modeling.megatron_gpt_model import MegatronGPTModel
from nemo.collections.nlp.parts.megatron_trainer_builder import MegatronTrainerBuilder
from nemo.core.config import hydra_runner
from nemo.utils.exp_manager import exp_manager


@hydra_runner(config_path="conf", config_name="megatron_gpt_config")
def pretrain(config):
    trainer = MegatronTrainerBuilder(config).create_trainer()
    exp_manager(trainer, config.exp_manager)
    trainer.fit(MegatronGPTModel(config.model, trainer))


if __name__ == "__main__":
    pretrain()
