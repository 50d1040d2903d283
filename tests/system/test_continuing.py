"""The walk-through of docs/continuing.md, with SmolLM2-135M.

One step at 16,384 tokens takes about ten minutes on two cores. So the samples here are short and
the steps few: `model.max_positions` states the doubled context, and nothing shows it was learnt.
"""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tests.processes import ROOT
from tests.test_docs import pipeloom_commands

pytestmark = [pytest.mark.system, pytest.mark.timeout(1200)]

NAME = "HuggingFaceTB/SmolLM2-135M"
HELD_OUT = "The weaver passes the shuttle through the warp, and the cloth grows by one thread."
LONG = [
    "model.max_positions=16384", "train.seq_len=32", "train.global_batch_size=4", "train.steps=4",
    "optim.warmup_steps=1", "checkpoint.keep_every=2", "data.validation=[held_out.txt]",
    "train.device=cpu",
]  # fmt: skip
COOL = ["train.steps=4", "optim.decay_steps=2"]


def scaled_down(command, overrides):
    return {word.partition("=")[0]: word for word in [*command, *overrides]}.values()


def metrics_of(run_dir):
    rows = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row for row in rows}


def test_smollm2_gets_twice_its_context_a_cool_down_and_an_export(start, tmp_path):
    def run(*arguments):
        finished = start(*arguments).finish(timeout=900)
        assert finished.status == 0, finished.output
        return finished.stdout

    for folder, source in ("books", "docs/development/architecture.md"), ("papers", "docs/data.md"):
        (tmp_path / folder).mkdir()
        shutil.copy(ROOT / source, tmp_path / folder / "text.txt")
    (tmp_path / "held_out.txt").write_text(HELD_OUT)
    train, branch, compare, export = pipeloom_commands(ROOT / "docs/continuing.md")

    assert "model.rope.theta" in run(*scaled_down(train, LONG))
    branch = [word.replace("step_00001000", "step_00000002") for word in branch]
    assert "jumps" not in run(*scaled_down(branch, COOL))
    long, cool = (metrics_of(tmp_path / "outputs" / name) for name in ("long", "cool"))
    assert [row["lr"] for row in long.values()] == pytest.approx([1e-4, 1e-4, 1e-4, 1e-5])
    assert [row["lr"] for row in cool.values()] == pytest.approx([5.5e-5, 1e-5])
    assert cool[3]["loss"] == long[3]["loss"]  # the same weights and samples
    assert cool[4]["loss"] != long[4]["loss"]
    assert cool[4]["epochs/books"] > 0 and cool[4]["epochs/papers"] > 0

    table = [line.split() for line in run(*compare).splitlines()]
    assert ["optim.decay_steps", "1", "2"] in table
    assert ["val_loss", *(f"{rows[4]['val_loss']:.4f}" for rows in (long, cool))] in table
    assert "Learning rate" in (tmp_path / "curves.svg").read_text()

    run(*export)
    shutil.rmtree(tmp_path / "outputs")  # 5 GB
    out = tmp_path / "my-model"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    source = AutoTokenizer.from_pretrained(NAME)
    assert model.config.rope_parameters["rope_theta"] == 400_000
    assert model.config.max_position_embeddings == 16_384
    assert tokenizer.model_max_length == 2 * source.model_max_length == 16_384
    assert tokenizer(HELD_OUT).input_ids == source(HELD_OUT).input_ids
    assert GenerationConfig.from_pretrained(out) == GenerationConfig.from_pretrained(NAME)
    tokens = torch.tensor([[*tokenizer(HELD_OUT).input_ids, tokenizer.eos_token_id]])
    with torch.no_grad():
        loss = model(tokens, labels=tokens).loss.item()
    assert loss == pytest.approx(cool[4]["val_loss"], abs=1e-4)
