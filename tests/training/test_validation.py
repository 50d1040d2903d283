"""Validation under a cap, and for each source."""

import json
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from conf.schema import DataConfig
from data.corpus import open_corpus
from data.tokenizing.tokenizer import load_tokenizer
from data.validation import choose_rows, validation_batches
from tests.training.jobs import metrics
from tests.training.runs import train

SIZES = {"long.txt": 700, "tiny.txt": 3, "short.txt": 150}


@pytest.fixture
def texts(tmp_path):
    draw = random.Random(0)
    for name, size in SIZES.items():
        (tmp_path / name).write_text("".join(draw.choices(name, k=size)))
    return [[*(tmp_path / name).read_bytes(), 256] for name in SIZES]


def scored_tokens(corpus, limit, batch, dp):
    return {
        stretch.label: sorted(
            (*row[: place + 1].tolist(),)
            for rank in range(dp)
            for samples in validation_batches(corpus, 8, batch, rank, dp, stretch, 1)
            for row, mask in zip(
                samples.tokens, samples.scored & (samples.documents >= 0), strict=True
            )
            for place in range(1, 9)
            if mask[place]
        )
        for stretch in choose_rows(corpus, 8, limit)
    }


@pytest.mark.parametrize("limit", [0, 200, 10**7])
def test_every_shape_scores_the_same_tokens_and_no_source_is_left_out(tmp_path, texts, limit):
    config = DataConfig(validation=[str(tmp_path / name) for name in SIZES])
    corpus = open_corpus(config, load_tokenizer("bytes"), 257, 8, True, need_training=False)
    first, *others = (scored_tokens(corpus, limit, *shape) for shape in ((1, 1), (4, 3), (50, 2)))
    assert others == [first, first]
    counts = [len(tokens) for tokens in first.values()]
    assert counts == ([160, 4, 32] if limit == 200 else [700, 4, 151])


def test_each_sources_loss_is_transformers_on_its_tokens(cli, tmp_path, texts):
    job = [f"data.validation=[{','.join(SIZES)}]", "train.eval_every=4", "model.mtp_layers=0"]
    cli(*train("dp-none", *job))
    cli("export", "run", "out")
    model, joined = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), sum(texts, [])  # noqa: RUF017
    rows = [torch.tensor(joined[start : start + 9]) for start in range(0, len(joined) - 1, 8)]
    cross_entropy = torch.nn.CrossEntropyLoss(reduction="none")
    losses = torch.cat([cross_entropy(model(row[None, :-1]).logits[0], row[1:]) for row in rows])
    expected = [part.mean().item() for part in (losses, *losses.split([700, 4, 151]))]
    line = metrics(tmp_path / "run")[-1]
    found = [line[key] for key in ("val_loss", *(f"val_loss/{name}" for name in SIZES))]
    assert found == pytest.approx(expected, rel=1e-5)

    capped = cli("eval", *train("one", *job, "train.eval_tokens=200")[1:]).stdout
    assert "reads 200 of the 856 held-out tokens" in capped and "tiny.txt: loss" in capped
    assert json.loads(capped.splitlines()[-1])["tokens"] == 196
