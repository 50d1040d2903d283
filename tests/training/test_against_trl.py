"""The objectives' losses and raw gradients, from a user's file, against TRL's trainers."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from data.samples import Samples
from data.stream import TrainingStream
from model.objectives.distill import Distill
from model.objectives.rollouts import Logprobs, PolicyGradient
from pipeloom.settings.overrides import load_config
from tests.checkpoint.huggingface.models import (
    CASES,
    architecture_of,
    assert_same_gradients,
    random_model,
)
from tests.data.chat.helpers import chat_tokenizer, write_records
from tests.marks import slow
from tests.one_process import OneProcess, import_weights, random_samples
from training.job.resolve import plan_job
from training.reference import Reference, with_reference

WORDS = ["the loop ends", "no", "a name is bound to an object", "yes it is", "see below"]
TEXTS = [
    {"prompt": f"Question {n}:", "chosen": f" {WORDS[n]}", "rejected": f" {WORDS[n - 2]}"}
    for n in range(5)
]
CHATS = [
    {
        key: [{"role": "user" if key == "prompt" else "assistant", "content": text.strip()}]
        for key, text in record.items()
    }
    for record in TEXTS
]


def saved_model(folder, scale=1.0):
    """A Llama with its tokenizer. `scale` moves all its weights."""
    folder.mkdir(exist_ok=True)
    chat_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = random_model("llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    for weight in model.state_dict().values():
        weight.mul_(scale)
    model.save_pretrained(folder)
    return model, tokenizer


def our_step(tmp_path, records, *overrides):
    """The job on these records, and all of them as one step."""
    write_records(file := tmp_path / "pairs.jsonl", records)
    settings = [f"model.init_from={tmp_path / 'model'}", f"data.sources=[{file}]"]
    settings += ["data.validation_fraction=0", "train.eval_every=0", "train.seq_len=192"]
    job = plan_job(load_config([*settings, *overrides], "plan"))
    stream = TrainingStream(job.corpus, 192, job.corpus.training[0].packing.rows, 0, 0, 1)
    samples = stream.next()
    stream.close()
    return job, samples


def ours_from(folder, job):
    model = OneProcess(job.setup.architecture)
    import_weights(folder, model.pieces)
    return model


def trls_loss(kind, tmp_path, records, tokenizer, *models, **settings):
    import trl
    from datasets import Dataset

    usual = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = getattr(trl, f"{kind}Config")(str(tmp_path / "trl"), **usual, **settings)
    data = Dataset.from_list(records)
    trainer = getattr(trl, f"{kind}Trainer")(
        *models, args=config, train_dataset=data, processing_class=tokenizer
    )
    batch = trainer.data_collator(list(trainer.train_dataset))
    (loss := trainer.compute_loss(trainer.model.train(), batch)).backward()
    return loss.item(), {key: own[0] for key, own in trainer._metrics["train"].items()}


@pytest.mark.parametrize(
    ("loss", "records"),
    [
        ("sigmoid", CHATS),
        ("sigmoid", TEXTS),
        *((loss, CHATS) for loss in ("sigmoid_norm", "hinge", "ipo", "robust", "apo_zero")),
    ],
)
def test_dpo(tmp_path, loss, records):
    (model, tokenizer), (first, _) = (
        saved_model(tmp_path / "model"),
        saved_model(tmp_path / "ref", 0.9),
    )
    flips = 0.2 * (loss == "robust")
    keys = f"objective.loss={loss} objective.beta=0.3 objective.label_smoothing={flips}"
    job, samples = our_step(tmp_path, records, *keys.split())
    reference = Reference({}, {})
    (batch,) = ours_from(tmp_path / "ref", job).forward(samples, Logprobs(), True)
    reference.note(samples, batch.reports[0].view(len(samples.tokens), -1).numpy())
    ours = ours_from(tmp_path / "model", job)
    totals = ours.forward_backward(with_reference(samples, job, reference), job.objective, True, 1)
    settings = {"loss_type": [loss], "beta": 0.3, "label_smoothing": flips}
    expected, logged = trls_loss("DPO", tmp_path, records, tokenizer, model, first, **settings)
    metrics = job.objective.metrics(totals)
    assert metrics["loss"] == pytest.approx(expected, rel=1e-4)
    assert metrics["reward_margin"] == pytest.approx(logged["rewards/margins"], abs=1e-4)
    assert metrics["reward_accuracy"] == pytest.approx(logged["rewards/accuracies"])
    assert_same_gradients(ours, model)


@pytest.mark.parametrize("loss", ["simpo", "orpo"])
def test_the_losses_without_a_reference(tmp_path, monkeypatch, loss):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from trl.experimental.cpo import CPOTrainer
    from trl.experimental.orpo import ORPOTrainer

    model, _ = saved_model(tmp_path / "model")
    job, samples = our_step(tmp_path, CHATS, f"objective.loss={loss}")
    ours, means = ours_from(tmp_path / "model", job), []
    for tokens, documents, scored in zip(
        samples.tokens, samples.documents, samples.scored, strict=True
    ):
        for own in (documents == number for number in range(documents.max() + 1)):
            ids = torch.tensor(tokens[own])
            logprobs = model(ids[None, :-1]).logits[0].log_softmax(1).gather(1, ids[1:, None])
            means.append(logprobs[scored[own][1:]].mean())
    chosen, rejected = torch.stack(means[::2]), torch.stack(means[1::2])
    trainer = SimpleNamespace(
        beta={"simpo": 2.0, "orpo": 0.1}[loss],
        accelerator=SimpleNamespace(device="cpu"),
        loss_type="simpo",
        simpo_gamma=0.5,
        label_smoothing=0.0,
        alpha=0.0,
    )
    if loss == "simpo":
        expected = CPOTrainer.cpo_loss(trainer, chosen, rejected)[0].mean()
    else:
        expected = -(chosen + ORPOTrainer.odds_ratio_loss(trainer, chosen, rejected)[0]).mean()
    expected.backward()
    totals = ours.forward_backward(samples, job.objective, True, 1)
    assert totals.means[0] == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(ours, model)


@pytest.mark.parametrize("records", [CHATS, TEXTS], ids=["chats", "texts"])
def test_a_reward_model(tmp_path, records):
    _, tokenizer = saved_model(tmp_path / "model")
    job, samples = our_step(
        tmp_path, records, "objective.kind=reward", "objective.center_weight=0.01"
    )
    ours = ours_from(tmp_path / "model", job)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "model", num_labels=1
    )
    theirs.score.weight.detach().copy_(ours.weights["score.weight"])
    totals = ours.forward_backward(samples, job.objective, True, 1)
    settings = {"center_rewards_coefficient": 0.01}
    expected, _ = trls_loss("Reward", tmp_path, records, tokenizer, theirs, **settings)
    assert totals.means[0] == pytest.approx(expected, rel=1e-4)
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize(
    ("student", "teacher"), [("llama", "gemma3-tuned"), slow("gemma4", "gpt_oss")]
)
def test_distillation(tmp_path, monkeypatch, student, teacher):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from trl.experimental.gkd import GKDTrainer

    theirs, ours = {}, {}
    for case in (student, teacher):
        theirs[case] = random_model(CASES[case][0], **CASES[case][1])
        theirs[case].save_pretrained(tmp_path / case)
        ours[case] = OneProcess(architecture_of(case))
        import_weights(tmp_path / case, ours[case].pieces)
    tokens, documents = random_samples(2, 30, 261)
    ids = torch.tensor(tokens)
    logits, taught = (theirs[case](ids[:, :-1]).logits for case in (student, teacher))
    kl = GKDTrainer.generalized_jsd_loss(logits, taught.detach(), ids[:, 1:], beta=0, temperature=2)
    next_token = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
    (expected := 0.7 * kl + 0.3 * next_token).backward()
    ours[student].teacher = ours[teacher]
    objective = Distill(temperature=2.0, teacher_weight=0.7, teacher_rows=261)
    totals = ours[student].forward_backward(Samples(tokens, documents * 0), objective)
    assert totals.means == pytest.approx([expected.item(), kl.item(), next_token.item()], rel=1e-5)
    assert_same_gradients(ours[student], theirs[student])


@pytest.mark.parametrize(
    ("loss", "high"), [("ppo", 1.28), ("cispo", 1.5), ("importance_sampling", 0)]
)
def test_policy_gradients(tmp_path, loss, high):
    import trl
    from datasets import Dataset

    model, tokenizer = saved_model(tmp_path / "model")
    ours = OneProcess(replace(architecture_of("llama"), vocab_size=len(tokenizer), norm_eps=1e-6))
    import_weights(tmp_path / "model", ours.pieces)
    (tokens, documents), random = random_samples(4, 9, 200), np.random.default_rng(0)
    samples = Samples(tokens, documents * 0)
    logprobs = ours.forward(samples, Logprobs())[0].reports[0].view(4, 9).numpy()
    old = (logprobs + random.normal(0, 0.5, (4, 9))).astype(np.float32)
    advantages, in_reply = np.float32([1.5, -0.5, 0.7, -1.7]), np.arange(9) >= 2
    fields = {"logprobs": old, "advantages": advantages[:, None] * in_reply / np.float32(28)}
    objective = PolicyGradient(loss=loss, high=high)
    totals = ours.forward_backward(replace(samples, fields=fields), objective, samples_at_once=1)

    unclipped = {"epsilon": 1.0, "epsilon_high": 1e9}
    config = trl.GRPOConfig(
        str(tmp_path / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        loss_type="cispo" if loss == "cispo" else "dapo",
        **({"epsilon_high": high - (loss == "ppo")} if high else unclipped),
    )
    data = Dataset.from_list([{"prompt": "x"}])
    trainer = trl.GRPOTrainer(
        model, lambda **_: 0, config, train_dataset=data, processing_class=tokenizer
    )
    trainer.current_gradient_accumulation_steps, ids = 1, torch.tensor(tokens)
    batch = {
        "prompt_ids": ids[:, :3],
        "prompt_mask": torch.ones(4, 3, dtype=torch.long),
        "completion_ids": ids[:, 3:],
        "completion_mask": torch.ones(4, 7, dtype=torch.long),
        "advantages": torch.tensor(advantages),
        "old_per_token_logps": torch.tensor(old[:, 2:]),
        "num_items_in_batch": torch.tensor(28),
    }
    (expected := trainer.compute_loss(model.train(), batch)).backward()
    assert totals.sums[0] == pytest.approx(expected.item(), rel=1e-4)
    assert_same_gradients(ours, model)
