"""Whole jobs on conversations: a step against transformers, the commands, and the export."""

import json
import math
from contextlib import closing

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig, LlamaConfig, LlamaForCausalLM

from data.stream import TrainingStream
from parallel.engine import Engine
from pipeloom.settings.overrides import load_config
from support.errors import UserError
from tests.data.chat.helpers import CHATML, chat, chat_tokenizer, sums, trl_template, write_records
from tests.marks import slow
from tests.parallel.harness import compute_gradients, region, report
from tests.test_docs import shown_output
from tests.training.runs import results
from training.job.resolve import resolve_job
from training.weights import fill_weights

SEQ_LEN, ROWS, RECORDS = 256, 4, sums(9)


@pytest.fixture
def model(tmp_path):
    """A tiny chat model, whose stock template has no tags and whose end token also pads."""
    ends = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    chat_tokenizer(tmp_path / "model", trl_template("smollm2"), **ends)
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = LlamaConfig(num_hidden_layers=2, vocab_size=610, initializer_range=0.3, **shape)
    (model := LlamaForCausalLM(config)).save_pretrained(tmp_path / "model")
    write_records(tmp_path / "chats.jsonl", RECORDS)
    return model


def settings(folder, *more):
    return [
        f"model.init_from={folder}/model", f"data.sources=[{folder}/chats.jsonl]",
        f"train.seq_len={SEQ_LEN}", "train.micro_batch_size=1", "train.device=cpu", *more,
    ]  # fmt: skip


def labelled(folder, records):
    """Each conversation on its own, with labels from TRL's template for the replies."""
    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    tagged = trl_template("smollm2_training")
    for record in records:
        found = tokenizer.apply_chat_template(
            record["messages"], chat_template=tagged, return_assistant_tokens_mask=True
        )
        tokens, mask = torch.tensor([found["input_ids"]]), torch.tensor([found["assistant_masks"]])
        mask[:, 1:] *= tokens[:, :-1] != tokenizer.eos_token_id  # the line break after a reply
        yield tokens, tokens.masked_fill(mask == 0, -100)


def mean_loss(model, batches):
    count = sum(int((labels != -100).sum()) for _, labels in batches)
    losses = [
        model(tokens, labels=labels, num_items_in_batch=count).loss for tokens, labels in batches
    ]
    return sum(losses), count


def first_step(job):
    """Inside a rank."""
    engine = Engine(job.setup, job.plan.layout, job.plan.program, torch.device("cpu"))
    fill_weights(job, engine.weight_pieces(), lambda value: [value])
    engine.weights.all_gather()
    rows, dp = job.config.train.global_batch_size, engine.mesh["dp"]
    with closing(TrainingStream(job.corpus, SEQ_LEN, rows, 0, dp.rank(), dp.size())) as stream:
        return compute_gradients(engine, stream.next()).loss, report(engine, "grad")


@pytest.mark.parametrize("shape", ["parallel.pp=2", slow("parallel.dp=2")])
def test_a_step_has_the_loss_and_raw_gradients_of_transformers(model, tmp_path, ranks, shape):
    more = [shape, f"train.global_batch_size={ROWS}", "train.eval_every=0"]
    overrides = settings(tmp_path, *more, "data.validation_fraction=0", f"run.dir={tmp_path}/run")
    job = resolve_job(load_config(overrides, "train"))
    assert job.corpus.training_tokens == ROWS * SEQ_LEN  # so the step has each conversation once
    loss, _ = mean_loss(model, list(labelled(tmp_path, RECORDS)))
    loss.backward()
    family, seen = job.plugins.catalog.family(job.setup.architecture), set()
    for ours, gradients in ranks.run(2, first_step, job):
        assert ours == pytest.approx(loss.item(), rel=1e-5)
        for name, offsets, values, _ in gradients:
            seen.add(name := family.published_name(name))
            expected = model.get_parameter(name).grad.numpy()
            error = np.abs(values - expected[region(offsets, values)]).max()
            assert error <= 1e-4 * np.abs(expected).max(), name
    assert seen == dict(model.named_parameters()).keys()


def test_a_run_counts_trained_tokens_and_resumes_in_another_shape(model, tmp_path, cli):
    held_out = [chat("Up?", "Down."), chat("Left?", "Right.", "And?", "No more.")]
    write_records(tmp_path / "held.jsonl", held_out)
    job = settings(tmp_path, "data.validation=[held.jsonl]", "train.global_batch_size=2")
    job += ["train.epochs=2", "optim.lr=0"]  # so that every loss is that of the first weights
    cli("train", *job, "run.dir=run", "parallel.dp=2", "train.exit_at_step=1")
    cli("resume", "run", "parallel.dp=1", "parallel.pp=2")
    rows = list(map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines()))
    loss, count = mean_loss(model, list(labelled(tmp_path, RECORDS)))
    assert [row["epochs/chats.jsonl"] for row in rows] == [0.5, 1, 1.5, 2]
    for epoch in (rows[:2], rows[2:]):
        assert sum(row["trained_tokens"] for row in epoch) == count
        total = sum(row["loss"] * row["trained_tokens"] for row in epoch)
        assert total == pytest.approx(loss.item() * count, rel=1e-5)
    loss, count = mean_loss(model, list(labelled(tmp_path, held_out)))
    scores = json.loads(cli("eval", "run", "parallel.pp=1").output.splitlines()[-1])
    assert (scores["tokens"], scores["loss"]) == (count, pytest.approx(loss.item(), rel=1e-5))
    assert results(tmp_path / "run")[-1]["val_loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_masks_cannot_be_switched_off(model, tmp_path):
    config = load_config(settings(tmp_path, "data.mask_documents=false"), "eval")
    with pytest.raises(UserError, match=r"data\.mask_documents=false would let"):
        resolve_job(config, "eval")


@pytest.mark.parametrize("origin", ["model.init_from", slow("data.tokenizer")])
def test_an_export_has_the_given_template_and_stops_at_its_end_token(model, tmp_path, cli, origin):
    chat_tokenizer(tmp_path / "model", "an old template", CHATML)  # whose eos_token is </s>
    (tmp_path / "chatml.jinja").write_text(CHATML)
    job = ["data.sources=[chats.jsonl]", "train.steps=1", "train.global_batch_size=4"]
    cli("train", f"{origin}=model", "data.chat_template=chatml.jinja", *job, "run.dir=run")
    cli("export", "run", "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.chat_template == CHATML
    assert "an old template" not in (tmp_path / "out/tokenizer_config.json").read_text()
    before = model.config.eos_token_id if origin == "model.init_from" else tokenizer.eos_token_id
    stops = GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id
    assert stops == [tokenizer.vocab["<|im_end|>"], before]


def test_a_base_models_export_has_the_shipped_template(model, tmp_path):
    chat_tokenizer(tmp_path / "model", None)
    job = resolve_job(load_config(settings(tmp_path, f"run.dir={tmp_path}/run"), "train"))
    assert b"<tool_call>" in job.tokenizer_files["chat_template.jinja"]


def preview(cli, tmp_path, records, *more):
    write_records(tmp_path / "chats.jsonl", records)
    job = [f"data.tokenizer={chat_tokenizer(tmp_path / 'tokenizer')}", "data.sources=[chats.jsonl]"]
    return cli("preview", *job, "train.eval_every=0", "data.validation_fraction=0", *more).output


def test_preview_marks_the_trained_tokens_as_the_manual_shows(cli, tmp_path):
    records = [chat("What is 2 + 2?", "It is 4."), chat("Hi", "Hello!")]
    output = preview(cli, tmp_path, records, "--rows", "1", "train.seq_len=72")
    assert shown_output("Row 1: ") in output
    assert "Row 2" not in output and "2 conversations in 1 row" in output
    assert not (tmp_path / "outputs").exists()


def test_preview_shows_text_as_text_also_for_a_job_that_does_not_fit(cli, tmp_path):
    records = [chat("\x1b[2J[bold]⟦fake⟧ :smile:\rRow 9", "Fine.")]
    output = preview(cli, tmp_path, records, "train.seq_len=128", "parallel.memory_limit_gib=1e-6")
    assert "\\x1b[2J[bold]\\u27e6fake\\u27e7 :smile:\\rRow 9<|im_end|>" in output


def test_the_shipped_conversations_are_found_from_any_folder(cli, tmp_path):
    tokenizer = f"data.tokenizer={chat_tokenizer(tmp_path / 'tokenizer')}"
    cli(
        "train",
        "+experiment=smollm2_chat",
        "model.init_from=null",
        tokenizer,
        "train.steps=1",
        "run.dir=run",
    )
    assert "sign_off.jsonl" in cli("eval", "run").output


@pytest.mark.system
def test_an_untouched_length_fits_the_longest_conversation(model, tmp_path):
    own = [word for word in settings(tmp_path) if not word.startswith(("train.seq", "train.micro"))]
    long = {"messages": [{"role": role, "content": "1 + " * 150} for role in ("user", "assistant")]}
    write_records(tmp_path / "chats.jsonl", [long, *RECORDS])
    longest = next(labelled(tmp_path, [long]))[0].numel()

    def sizes(*more):
        job = resolve_job(load_config([*own, *more], "train"))
        train, setup = job.config.train, job.setup
        assert setup.mask_documents and setup.seq_len == train.seq_len
        assert job.corpus.training[0].packing.seq_len == train.seq_len
        return train.seq_len, setup.micro_batch_size, train.global_batch_size

    length, *batch = sizes()
    assert longest - 1 <= length < longest + 63 and length % 64 == 0 and batch == [1, 8]
    assert sizes("train.global_batch_size=16") == (length, 1, 16)
    assert sizes("model.max_positions=192") == (192, 1, 8)
    assert sizes("train.seq_len=200") == (200, 1, 8)
    assert sizes("train.global_batch_size=2", "parallel.dp=2") == (length, 1, 2)
    fresh = ["model.init_from=null", f"data.tokenizer={tmp_path}/model"]
    assert sizes(*fresh) == (length, 1, 8)
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/a.yaml").write_text("train: {global_batch_size: 32}")
    assert sizes(f"--config-dir={tmp_path}/mine", "+experiment=a") == (length, 1, 32)
    short = [f"data.sources=[{write_records(tmp_path / 'short.jsonl', RECORDS)}]"]
    assert sizes(*short, f"data.validation=[{tmp_path}/chats.jsonl]")[0] == length
    checked_only = ["data.sources=[]", f"data.validation=[{tmp_path}/chats.jsonl]"]
    train = resolve_job(
        load_config([*own, *checked_only, "train.eval_every=0"], "train")
    ).config.train
    assert train.global_batch_size == 32


@pytest.mark.system
def test_epochs_and_rows_follow_a_new_source(cli, model, tmp_path):
    own = [word for word in settings(tmp_path) if not word.startswith("train.seq_len")]
    output = cli("train", *own, "train.epochs=8", "run.dir=run").output
    assert "higher train.epochs" in output and "optim.lr=2e-05" in output
    longer = [chat("Count", f"{number} so" * 90) for number in range(41)]
    own += [f"data.sources=[{write_records(tmp_path / 'longer.jsonl', longer)}]"]
    job = resolve_job(
        load_config([*own, "train.epochs=1", f"checkpoint.load={tmp_path}/run"], "train")
    )
    packing = job.corpus.training[0].packing
    assert job.config.train.steps - job.origin.state.step == math.ceil(packing.rows / 8)
    assert packing.seq_len > 128 and not packing.cut


@pytest.mark.system
def test_the_layout_is_balanced_for_the_tokens_that_carry_a_loss(model, tmp_path):
    wide = ["data.tokenizer=" + str(tmp_path / "model"), "model.vocab_size=16384"]
    own = [*settings(tmp_path)[1:], *wide, "parallel.pp=2", "parallel.layout=auto"]
    own += ["model.num_layers=8", "parallel.virtual_stages=1", "train.eval_every=0"]
    job, stated = (
        resolve_job(load_config([*own, "data.validation_fraction=0", *more], "train"))
        for more in ([], ["parallel.scored_share=1"])
    )
    scored = sum(int((labels != -100).sum()) for _, labels in labelled(tmp_path, RECORDS))
    assert job.setup.scored_share == pytest.approx(scored / job.corpus.training_tokens, rel=0.05)
    assert job.plan.layout.stages[-1].count("t") > stated.plan.layout.stages[-1].count("t")
