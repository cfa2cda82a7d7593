import pytest
from lightning.pytorch import Trainer
from megatron.core.num_microbatches_calculator import init_num_microbatches_calculator
from nemo.collections.common.tokenizers import AutoTokenizer
from nemo.lightning import io

from nemo_fim import FIMError
from nemo_fim.hosts.nemo2 import FIMPreTrainingDataModule
from tests.support.corpora import all_tokens, build

FIM = {"rate": 0.9, "loss": "middle"}


def test_the_data_module_builds_our_samples_and_survives_nemos_serialisation(kit, corpus, tmp_path):
    tokenizer = AutoTokenizer(str(kit.path), use_fast=True)
    options = {"seq_length": 128, "seed": 1, "split": "8,1,1", "index_mapping_dir": str(tmp_path), "num_workers": 0}
    module = FIMPreTrainingDataModule(corpus, fim=FIM, tokenizer=tokenizer, **options)
    module.io_dump(tmp_path / "context", [])
    expected = build(corpus, kit.tokenizer, FIM, (80, 16, 8), split="8,1,1")
    for each in (module, io.load(tmp_path / "context")):
        each.build(
            trainer_max_steps=10,
            trainer_val_check_interval=10,
            trainer_limit_val_batches=1,
            trainer_limit_test_batches=1,
        )
        assert all_tokens(each._train_ds, 80) == all_tokens(expected[0], 80)
        assert all_tokens(each._validation_ds, 16) == all_tokens(expected[1], 16)
    assert module._train_ds[3]["loss_mask"].equal(expected[0][3]["loss_mask"])
    assert any(kit.id("<fim_middle>") in tokens for tokens in all_tokens(module._train_ds, 5))


def test_a_bad_block_is_refused_at_once(corpus):
    with pytest.raises(FIMError, match="Did you mean 'rate'"):
        FIMPreTrainingDataModule(corpus, fim={"rat": 1})


def test_a_changed_resume_is_refused(kit, corpus, tmp_path):
    def built(rate, **options):
        tokenizer = AutoTokenizer(str(kit.path), use_fast=True)
        options |= {"tokenizer": tokenizer, "seq_length": 128, "split": "8,1,1", "index_mapping_dir": str(tmp_path)}
        module = FIMPreTrainingDataModule(corpus, fim={"rate": rate}, **options)
        module.trainer, module.init_global_step = Trainer(accelerator="cpu", logger=False), 0
        module.build(10, 10, 1, 1)
        return module

    init_num_microbatches_calculator(0, None, 8, 4, 1)
    state = built(0.5).state_dict()
    built(0.5).load_state_dict(state)
    with pytest.raises(FIMError, match=r"fim.rate was 0.5 and is now 0.9.*allow_changed_resume=True"):
        built(0.9).load_state_dict(state)
    built(0.9, allow_changed_resume=True).load_state_dict(state)
