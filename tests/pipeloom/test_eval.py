"""`pipeloom eval`, against transformers on tokens that are cut here."""

import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.marks import slow
from tests.training import runs

unbroken = runs.unbroken
DOCUMENTS = ["Five samples,", "the last of them", "short."]
SEQ_LEN = 8
DATA = [
    "data.validation=[held_out.jsonl]", f"train.seq_len={SEQ_LEN}", "train.micro_batch_size=1",
    "train.global_batch_size=4", "train.device=cpu",
]  # fmt: skip


@pytest.fixture(autouse=True)
def held_out(tmp_path):
    lines = (json.dumps({"text": text}) + "\n" for text in DOCUMENTS)
    (tmp_path / "held_out.jsonl").write_text("".join(lines))


@torch.no_grad()
def losses_of(folder, masked=False):
    """Each target's loss. With `masked`, every document's part of a sample stands alone."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokens = [token for text in DOCUMENTS for token in [*text.encode(), 256]]
    parts = [tokens[at : at + SEQ_LEN + 1] for at in range(0, len(tokens) - 1, SEQ_LEN)]
    assert len(parts) == 5 and len(parts[-1]) <= SEQ_LEN
    if masked:
        cuts = [part.index(256) + 1 if 256 in part else 0 for part in parts]
        parts = [
            half for part, at in zip(parts, cuts, strict=True) for half in (part[:at], part[at:])
        ]
    rows = [torch.tensor(part) for part in parts if len(part) > 1]
    loss = torch.nn.CrossEntropyLoss(reduction="none")
    return torch.cat([loss(model(row[None, :-1]).logits[0], row[1:]) for row in rows])


def assert_reports(finished, losses):
    loss = losses.mean().item()
    expected = {"loss": loss, "perplexity": math.exp(loss), "tokens": len(losses)}
    assert json.loads(finished.stdout.splitlines()[-1]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("shape", "overrides"),
    [
        ("one", []),
        slow("pp", ["parallel.dp=2"]),
        ("zbv", ["parallel.tp=2", "data.mask_documents=true"]),
        slow("dp-full", ["data.mask_documents=true"]),
        *[slow(shape, []) for shape in runs.SHAPES if shape != "one"],
    ],
)
def test_a_checkpoint_has_the_loss_of_its_export(cli, tmp_path, unbroken, shape, overrides):
    run = unbroken("all-full")
    cli("export", run, "out")
    finished = cli("eval", f"checkpoint.load={run}", *DATA, *runs.parallel(shape), *overrides)
    assert_reports(finished, losses_of(tmp_path / "out", "data.mask_documents=true" in overrides))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["held_out.jsonl", "out"]


@pytest.mark.system
def test_published_weights_are_evaluated_trained_on_and_validated_alike(cli, tmp_path, unbroken):
    cli("export", unbroken("pp"), "first")
    job = ["model.init_from=first", "run.dir=run", "parallel.pp=2", "model.mtp_layers=1", *DATA]
    before = cli("eval", *job)
    assert "run.dir run holds no checkpoint" in before.stderr
    assert_reports(before, losses_of(tmp_path / "first"))

    assert (
        "1 start fresh"
        in cli("train", *job, "data.sources=[]", "optim=pretrain", "train.steps=2").stdout
    )
    cli("export", "run", "second")
    losses = losses_of(tmp_path / "second")
    assert_reports(cli("eval", *job), losses)
    expected = losses.mean().item()
    assert runs.results(tmp_path / "run")[-1]["val_loss"] == pytest.approx(expected, rel=1e-5)
    assert abs(expected - losses_of(tmp_path / "first").mean()) > 1e-3


@pytest.mark.parametrize(
    ("arguments", "words"), [([], "no weights to load"), (["run.dir=typo"], "does not exist")]
)
def test_fresh_weights_are_never_evaluated(cli, arguments, words):
    assert words in cli("eval", *arguments, status=2).stderr
