import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from tests.support.forking import train_forked
from tests.support.training import NO_SAVING, SCRIPT, STEPS, environment, train

pytestmark = pytest.mark.slow

NEMO_LIKE = Path(__file__).parent / "nemo_like"
THEIR_SCRIPT = (sys.executable, str(NEMO_LIKE / "pretrain.py"))
OUR_CLASS = "the dataset is nemo_fim.datasets.gpt.GPTFIMDataset"


def all_samples(run):
    return [tokens for batch in run.batches().values() for tokens, *_ in batch]


def test_one_override_hooks_a_foreign_script_and_the_users_block_wins(job, kit, tmp_path):
    theirs = train(
        tmp_path / "theirs", *job, NO_SAVING, "+fim=starcoder", "--config-name=with_block", command=THEIR_SCRIPT
    )
    assert OUR_CLASS in theirs.succeeded().output
    assert all(kit.id("<fim-middle>") in tokens for tokens in all_samples(theirs))

    flags = (
        "--config-path",
        os.path.relpath(NEMO_LIKE / "conf", Path(SCRIPT[1]).parent),
        "--config-name",
        "with_block",
    )
    ours = train(tmp_path / "ours", *flags, *job, NO_SAVING, "model.data.add_fim=true").succeeded()
    assert (ours.batches(), ours.losses()) == (theirs.batches(), theirs.losses())


def test_with_add_fim_off_the_batches_are_stock_nemos(job, tmp_path):
    stock = train(tmp_path / "stock", *job, NO_SAVING, command=THEIR_SCRIPT).succeeded()
    ours = train_forked(tmp_path / "ours", f"--config-path={NEMO_LIKE / 'conf'}", *job, NO_SAVING).succeeded()
    assert "the dataset is megatron.core.datasets.gpt_dataset.GPTDataset" in ours.output
    assert len(ours.batches()) == STEPS
    assert ours.batches() == stock.batches()


def test_mock_data_trains_with_another_format(job, kit, tmp_path):
    changes = ("model.data.data_impl=mock", "~model.data.data_prefix", "+fim=seed-coder")
    run = train_forked(tmp_path, *job, NO_SAVING, *changes).succeeded()
    assert "MockGPTFIMDataset" in run.output
    assert any(kit.id("<[fim-middle]>") in tokens for tokens in all_samples(run))


@pytest.mark.hub
def test_sentinels_are_added_to_a_megatron_tokenizer_before_the_embedding_is_sized(job, tmp_path):
    transformers.AutoTokenizer.from_pretrained("gpt2", use_fast=False).save_vocabulary(str(tmp_path))
    tokenizer = ("library=megatron", "type=GPT2BPETokenizer", "vocab_file=vocab.json", "merge_file=merges.txt")
    sizing = ("~model.override_vocab_size", "model.make_vocab_size_divisible_by=1")
    changes = (*(f"model.tokenizer.{change}" for change in tokenizer), *sizing)
    run = train(tmp_path, *job, NO_SAVING, *changes, HF_HUB_OFFLINE="1").succeeded()
    assert max(map(max, all_samples(run))) == 50_259


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["model.data.fim.extra_tokens.prefix='<fim_prefx>'"], "Did you mean '<fim_prefix>'"),
        (["model.override_vocab_size=2001"], "but the embedding has 2001 rows"),
    ],
)
def test_a_bad_sentinel_stops_the_job(job, tmp_path, changes, message):
    assert message in train_forked(tmp_path, *job, *changes, ranks=2).refused()


def test_a_refusal_inside_a_callback_stops_a_foreign_script(job, tmp_path):
    run = train(tmp_path, *job, "+fim=starcoder", "+model.data.legacy_dataset=true", command=THEIR_SCRIPT)
    assert "legacy_dataset" in run.refused()


def test_a_crash_inside_a_callback_stops_the_job_too(job, tmp_path):
    run = train(tmp_path, *job, "~model.num_layers")
    assert run.status == 1
    assert "could not hook into NeMo, so the job stops" in run.output


def test_the_dataset_hook_patches_nothing_in_torch(tmp_path):
    program = """if True:
        import torch
        from nemo.collections.nlp.models.language_modeling import megatron_gpt_model as gpt
        def functions():
            owners = (torch, torch.cuda, torch.Tensor)
            return [{k: v for k, v in vars(owner).items() if callable(v)} for owner in owners]
        before, build_model = functions(), gpt.build_model
        from nemo_fim.hosts.nemo import patches
        patches.mend_trainer()
        patches.use_fim_dataset()
        assert functions() == before and gpt.build_model is not build_model
        from nemo_fim.hosts.cpu import nemo as standins
        standins.install()
        assert functions() != before
    """
    subprocess.run([sys.executable, "-c", program], env=environment(tmp_path), check=True)


@pytest.mark.nemo_checkout
@pytest.mark.parametrize("name", ["megatron_gpt_config", "megatron_starcoder_config", "megatron_starcoder2_config"])
def test_nemos_own_script_and_yamls(job, kit, tmp_path, name):
    script = Path(os.environ["NEMO_CHECKOUT"], "examples/nlp/language_modeling/megatron_gpt_pretraining.py")
    own = [change.replace("model.data.data_prefix", "++model.data.data_prefix") for change in job]
    changes = ("model.tokenizer.library=huggingface", "exp_manager.create_wandb_logger=false", "model.data.fim.rate=1")
    run = train(tmp_path, *own, *changes, "+fim=starcoder", f"--config-name={name}", command=(sys.executable, script))
    assert OUR_CLASS in run.succeeded().output
    assert ('"split_sample": "<file_sep>"' in run.output) == ("starcoder2" in name)
    assert all(kit.id("<fim_middle>") in tokens for tokens in all_samples(run))
    assert run.checkpoint("*-last").is_dir()
