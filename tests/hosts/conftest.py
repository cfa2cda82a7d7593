import pytest

from tests.support.training import SMALL, train


@pytest.fixture(scope="session")
def job(kit, corpus):
    """Overrides for a small run on the CPU. The vocabulary is fixed, since NeMo pads it by the TP size."""
    data = (f"model.tokenizer.type={kit.path}", f"model.data.data_prefix=[{corpus}]", "+model.override_vocab_size=2048")
    return ("+platform=cpu", *SMALL, *data)


@pytest.fixture(scope="session")
def unbroken(job, tmp_path_factory):
    saving = "exp_manager.checkpoint_callback_params.save_nemo_on_train_end=true"
    return train(tmp_path_factory.mktemp("unbroken"), *job, saving).succeeded()
