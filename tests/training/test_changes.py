"""What may change on loaded weights: RoPE, more vocabulary rows, and more multi-token layers."""

import json

import numpy as np
import pytest
import transformers

from checkpoint.huggingface.config import read_pretrained
from data.tokenizing.tokenizer import load_tokenizer
from pipeloom.settings.overrides import load_config
from support.errors import UserError
from tests.checkpoint.huggingface.models import CASES, assert_same_function, random_model
from tests.one_process import OneProcess, import_weights
from tests.training import runs
from tests.training.runs import HALF, checkpoint, parallel, train
from training.job.resolve import plan_job

unbroken = runs.unbroken
BRIEF = ["train.steps=1", "train.seq_len=8", "train.global_batch_size=8", "train.eval_every=0"]
STILL = [*BRIEF, "optim.lr=0"]


def published(folder, case="llama", added=()):
    family, settings, _ = CASES[case]
    model = random_model(family, **{"vocab_size": 257, **settings})
    model.get_input_embeddings().weight.data += 1  # so that a fresh row would be far from the mean
    model.save_pretrained(folder)
    save_tokenizer(folder, added)
    return model


def save_tokenizer(folder, added):
    folder.mkdir(exist_ok=True)
    for name, content in load_tokenizer("bytes").files().items():
        (folder / name).write_bytes(content)
    if added:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens(list(added))
        tokenizer.save_pretrained(folder)


def planned(*overrides):
    return plan_job(load_config([str(each) for each in overrides], "plan"))


@pytest.mark.system
def test_yarn_replaces_a_published_models_scaling_and_reaches_the_export(cli, tmp_path):
    published(tmp_path / "source", "llama3")
    yarn = ["model.rope.kind=yarn", "model.rope.factor=8", "model.max_positions=512"]
    output = cli(
        "train", "model.init_from=source", "data.sources=[]", *yarn, *STILL, "run.dir=run"
    ).stdout
    assert "model.rope.kind llama3 -> yarn" in output
    assert (
        "Nothing to do"
        in cli(
            "train", "model.init_from=source", "data.sources=[]", *yarn, *STILL, "run.dir=run"
        ).stdout
    )
    cli("export", "run", "out")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    rope = theirs.config.rope_parameters
    assert (rope["rope_type"], rope["factor"], rope["rope_theta"]) == ("yarn", 8, 500)
    assert (rope["original_max_position_embeddings"], theirs.config.max_position_embeddings) == (
        64,
        512,
    )
    ours = OneProcess(read_pretrained(tmp_path / "out").architecture)
    import_weights(tmp_path / "source", ours.pieces)
    assert_same_function(ours, theirs)


def test_an_experiment_file_can_change_rope_but_another_models_preset_does_not(tmp_path):
    published(tmp_path / "source")
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/long.yaml").write_text("model: {rope: {theta: 1e6}, vocab_size: 300}")
    source = f"model.init_from={tmp_path}/source"
    model = planned("--config-dir", tmp_path, "+experiment=long", source).setup.architecture
    assert (model.rope.theta, model.vocab_size) == (1e6, 300)
    model = planned("model=llama3_8b", "model.num_layers=2", source).setup.architecture
    assert (model.rope.theta, model.vocab_size) == (1e4, 257)


@pytest.mark.parametrize(
    "change", ["model.vocab_size=256", "model.ffn_size=9", "model.sliding_window=4"]
)
def test_all_else_is_refused(tmp_path, change):
    published(tmp_path)
    with pytest.raises(UserError, match=f"{change.replace('=', ' is ')} here"):
        planned(f"model.init_from={tmp_path}", change, "model.rope.theta=500")


@pytest.mark.system
def test_added_tokens_start_near_the_mean_and_alike_in_every_shape(cli, tmp_path):
    source = published(tmp_path / "source", added=["<a>", "<b>"])
    (tmp_path / "text.txt").write_text("some <a> and <b> " * 20)
    job = ["train", "model.init_from=source", "data.sources=[text.txt]", *STILL]
    assert "model.vocab_size to 259 or more" in cli(*job, status=2).stderr
    assert "2 new rows" in cli(*job, "model.vocab_size=259", "run.dir=one").stdout
    cli(*job, "model.vocab_size=259", "run.dir=many", *parallel("tp"), "parallel.dp=2")
    one, many = (runs.tensors(checkpoint(tmp_path / run, 1), ["weight"]) for run in ("one", "many"))
    for name, module in {"embedding": source.model.embed_tokens, "lm_head": source.lm_head}.items():
        old, grown = module.weight.detach().numpy(), one["weight", f"{name}.weight"]
        assert (grown == many["weight", f"{name}.weight"]).all() and (grown[:257] == old).all()
        assert 0 < np.abs(grown[257:] - old.mean(0)).max() < 0.01
    cli("export", "many", "out")
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").vocab_size == 259
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("<b>").input_ids == [258]


@pytest.mark.system
def test_a_checkpoint_keeps_its_moments_through_all_three_changes(cli, tmp_path, unbroken):
    saved = checkpoint(unbroken("one"), HALF)
    save_tokenizer(tmp_path / "more", ["<a>"])
    changes = ["model.rope.theta=500", "model.vocab_size=258", "model.mtp_layers=2"]
    # The step changes nothing but for decaying the moments, and adding a gradient of almost zero.
    still = ["optim.lr=0", "optim.clip_norm=1e-12", f"train.steps={HALF + 1}"]
    command = train(
        "dp-optimizer", f"checkpoint.load={saved}", "data.tokenizer=more", *changes, *still
    )
    output = cli(*command).stdout
    for words in ("theta 10000.0 -> 500.0", "1 new row", "1 start fresh", "the data starts anew"):
        assert words in output
    before, after = runs.tensors(saved), runs.tensors(checkpoint(tmp_path / "run", HALF + 1))
    for (kind, name), tensor in before.items():
        decay = {"weight": 1, "exp_avg": 0.9, "exp_avg_sq": 0.95}[kind]
        np.testing.assert_allclose(after[kind, name][: len(tensor)], decay * tensor, 1e-5, 1e-12)
    assert after["weight", "mtp.1.proj.weight"].std() == pytest.approx(0.2, rel=0.2)
    cli("export", "run", "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["rope_theta"] == 500
    error = cli(*train("one", "model.rope.theta=7", *changes[1:]), status=2).stderr
    assert "as checkpoint.load to a new run.dir" in error
