"""With every objective, each mix of parallelism and each micro-batch size equals one process."""

from dataclasses import replace

import numpy as np
import pytest

from conf.schema import LoraConfig
from data.samples import Samples
from model.objectives.distill import Distill
from model.objectives.dpo import Dpo
from model.objectives.pairs import REFERENCE
from model.objectives.reward import Reward
from model.objectives.rollouts import PolicyGradient
from tests.marks import slow
from tests.one_process import OneProcess, initialize_all, tiny
from tests.parallel.harness import SEED, STD, STRONG, case, compute_gradients, region, report
from tests.parallel.test_experts import PLAIN

ROWS, LENGTH = 12, 12
TEACHER = tiny(family="qwen3_moe", hidden_size=24, num_layers=3, freeze=["*"], moe=PLAIN["moe"])
OBJECTIVES = {
    "dpo": Dpo(0.3, loss="sigmoid_norm", beta=0.5),
    "reward": Reward(center_weight=0.1, pad_id=3),
    "distill": Distill(0.3, 0.01, 2.0, 0.7, TEACHER, teacher_rows=90),
    "ppo": PolicyGradient(loss="ppo"),
}


def step_samples():
    """Rows of no pair, one or two, with replies that cross the cuts of cp and tp."""
    random = np.random.default_rng(0)
    kinds = [[], [5, 7], [3, 2, 4, 3], [9, 2], [2, 2, 2, 4]]
    documents = np.full((ROWS, LENGTH + 1), -1, np.int32)
    for row in range(ROWS):
        lengths = kinds[row % 5]
        documents[row, : sum(lengths)] = np.arange(len(lengths)).repeat(lengths)
    scored = (np.diff(documents, prepend=-1) == 0) & (documents >= 0)
    names = REFERENCE, "advantages", "logprobs"
    fields = {name: random.normal(size=(ROWS, LENGTH)).astype(np.float32) for name in names}
    fields["logprobs"] -= 5
    return Samples(random.integers(4, 101, documents.shape), documents, scored, fields)


def one_step(split):
    engine, objective = split.engine(), split.setup.objective
    if engine.teacher:
        initialize_all(engine.teacher.weight_pieces(), TEACHER, SEED + 1, STD)
        engine.teacher.weights.all_gather()
    samples = step_samples().share(engine.mesh["dp"].rank(), split.setup.dp)
    measured = engine.forward(samples, objective)
    result = compute_gradients(engine, samples, objective)
    return objective.metrics(measured), result.metrics, report(engine, "grad")


@pytest.mark.parametrize("kind", OBJECTIVES)
@pytest.mark.parametrize(
    ("schedule", "model", "settings"),
    [
        ("zbv", {"tie_embeddings": True}, {"pp": 2, "tp": 2, "sequence_parallel": True}),
        ("1f1b", {}, {"dp": 2, "cp": 2, "shard": "full", "micro_batch_size": 3}),
        slow("dualpipev", PLAIN, {"pp": 2, "dp": 2, "ep": 2, "micro_batch_size": 1}),
        slow("gpipe", {"lora": LoraConfig(3, 5.0)}, {"pp": 2, "tp": 2, "recompute": "full"}),
        slow("zero_bubble", {}, {"pp": 2, "cp": 2, "offload": True, "recompute": "selective"}),
        slow("1f1b", PLAIN, {"pp": 2, "dp": 3, "shard": "optimizer", "micro_batch_size": 4}),
    ],
)
def test_the_metrics_and_raw_gradients_are_those_of_one_process(
    ranks, kind, schedule, model, settings
):
    objective, size = OBJECTIVES[kind], settings.get("micro_batch_size", 2)
    layout = "Et|t|t|L" if kind == "reward" else "Et|t|m|L"
    shape = {"seq_len": LENGTH, "microbatches": ROWS // size // settings.get("dp", 1)}
    settings = {**shape, "mask_documents": True, "objective": objective, **settings}
    split = case(layout, schedule, {**model, "head": objective.head}, **settings)
    whole = OneProcess(split.setup.architecture, SEED, STD, balance=STRONG)
    whole.teacher = OneProcess(TEACHER, SEED + 1, STD) if kind == "distill" else None
    expected = objective.metrics(whole.forward_backward(step_samples(), objective, True))
    largest = max(grad.abs().max().item() for grad in whole.gradients.values())
    for measured, metrics, gradients in ranks.run(split.setup.world_size, one_step, split):
        assert measured == pytest.approx(expected, rel=1e-4, abs=1e-6)
        assert {key: metrics[key] for key in expected} == pytest.approx(
            expected, rel=1e-4, abs=1e-6
        )
        for name, offsets, values, _ in gradients:
            own = whole.gradients[name].numpy()
            error = np.abs(values - own[region(offsets, values)]).max()
            assert error <= 1e-4 * np.abs(own).max() + 1e-7 * largest, name


def test_without_a_weight_the_multi_token_layers_add_nothing_to_dpo():
    objective, samples = replace(OBJECTIVES["dpo"], mtp_weight=0.0), step_samples()
    plain, deeper = OneProcess(tiny()), OneProcess(tiny(mtp_layers=1))
    totals = [model.forward_backward(samples, objective, True) for model in (plain, deeper)]
    assert objective.metrics(totals[0]) == objective.metrics(totals[1])
    for name, grad in deeper.gradients.items():
        assert grad.equal(plain.gradients.get(name, grad * 0)), name
