"""Every layout that `plan` offers passes the checks of nemo-fim, NeMo and megatron-core, at the recipe's full size."""

import pytest

from nemo_fim.hosts.nemo.composing import compose_job
from nemo_fim.hosts.nemo.plan import plan_job
from nemo_fim.hosts.nemo.preflight import check_job
from nemo_fim.planning.hardware import GPUS
from tests.hosts.test_recipes import PARAMETERS
from tests.rehearsal.jobs import call_on_pretend_gpu


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_trainer_accepts_each_layout_for_each_gpu(kit, corpus, name):
    config = compose_job(name, [])
    offered = set()
    for gpu in GPUS:
        for count in (8, 32):
            plan = plan_job(config, gpu, count, None)
            layouts = [*plan["layouts"], plan["smallest"], plan["configured"]]
            offered |= {tuple(layout["overrides"]) for layout in layouts}
    assert len(offered) >= 8
    job = (f"model.tokenizer.type={kit.path}", f"model.data.data_prefix=[{corpus}]", "trainer.accelerator=cpu")
    assert call_on_pretend_gpu(_refused_layouts, name, job, offered) == {}


class _ReachedTheLayers(Exception):
    """NeMo has accepted the job, and would now start the ranks and allocate the weights."""


def _refused_layouts(name, job, layouts):
    from megatron.core.num_microbatches_calculator import destroy_num_microbatches_calculator
    from nemo.collections.nlp.models.language_modeling import megatron_gpt_model as nemo_gpt
    from nemo.collections.nlp.parts.megatron_trainer_builder import MegatronTrainerBuilder
    from nemo.utils import logging

    def stop(**arguments):
        raise _ReachedTheLayers

    logging.setLevel(logging.ERROR)
    nemo_gpt.build_model, refused = stop, {}
    for overrides in layouts:
        config = compose_job(name, [*job, *overrides])
        del config.hydra
        destroy_num_microbatches_calculator()
        try:
            check_job(config)
            nemo_gpt.MegatronGPTModel(config.model, MegatronTrainerBuilder(config).create_trainer())
        except _ReachedTheLayers:
            pass
        except Exception as error:
            refused[overrides] = repr(error)
    return refused
