"""Context parallelism equals one process, alone and with everything else."""

from dataclasses import replace

import numpy as np
import pytest

from conf.schema import LoraConfig
from data.samples import Samples
from parallel.setup import check_degrees
from support.errors import UserError
from tests.marks import slow
from tests.one_process import OneProcess
from tests.parallel.harness import (
    MTP_WEIGHT,
    SEED,
    STD,
    assert_equals_one_process,
    case,
    compute_gradients,
    region,
    report,
)
from tests.parallel.test_experts import GLM, LATENT, SHARED
from tests.parallel.test_gradients import FAMILIES, SHARDS, TIED


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "cp"), [(4, 4, 2), (4, 2, 4), (4, 1, 2), (6, 3, 2), (6, 2, 3)]
)
def test_any_grouping_of_heads_with_mtp(ranks, heads, kv_heads, cp, masked):
    """The cuts fall inside samples and documents, of which some have one token."""
    model = {"num_heads": heads, "num_kv_heads": kv_heads, **TIED}
    settings = {"cp": cp, "mask_documents": masked, "micro_batch_size": 3, "seq_len": 8}
    assert_equals_one_process(ranks, case("EtmmL", model=model, **settings))


@pytest.mark.parametrize("masked", [False, slow(True)])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_with_its_windows(ranks, family, masked):
    model = {"family": family, "head_dim": 6, **FAMILIES[family]}
    settings = {"cp": 2, "micro_batch_size": 1, "seq_len": 14, "mask_documents": masked}
    assert_equals_one_process(ranks, case("EttL", model=model, **settings))


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble", "zbv", slow("gpipe")])
@pytest.mark.parametrize("recompute", ["full", slow("none"), slow("selective")])
def test_each_schedule(ranks, schedule, recompute):
    settings = {"pp": 2, "cp": 2, "recompute": recompute, "offload": True, "mask_documents": True}
    assert_equals_one_process(ranks, case("Et|t|m|L", schedule, TIED, **settings))


@pytest.mark.parametrize("shard", SHARDS)
@pytest.mark.parametrize(
    "others",
    [
        {"dp": 2},
        {"tp": 2, "sequence_parallel": True},
        slow({"tp": 2, "recompute": "selective"}),
        slow({"dp": 2, "tp": 2, "sequence_parallel": True}),
    ],
)
def test_dp_tp_and_each_sharding(ranks, others, shard):
    assert_equals_one_process(ranks, case("EtmL", model=TIED, cp=2, shard=shard, **others))


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (LATENT, {"ep": 2, "mask_documents": True, "micro_batch_size": 3}),
        slow(LATENT, {"tp": 2, "ep": 4, "sequence_parallel": True, "recompute": "full"}),
        (LATENT, {"tp": 2, "micro_batch_size": 1}),
        slow(SHARED, {"dp": 2, "ep": 2, "shard": "full", "micro_batch_size": 1}),
        slow(GLM, {"pp": 2, "tp": 2, "ep": 2, "shard": "optimizer"}),
    ],
)
def test_experts_and_latent_attention(ranks, model, settings):
    assert_equals_one_process(ranks, case("Et|tmL", model=model, cp=2, **settings))


def test_adapters_and_frozen_stages(ranks):
    lora = {"lora": LoraConfig(2, 4.0, ["layers.1.*.k_proj", "layers.1.*.o_proj"])}
    assert_equals_one_process(ranks, case("Et|tL", "zero_bubble", lora, pp=2, cp=2))


def test_bf16(ranks):
    low = case("EtL", cp=2, shard="optimizer", precision="bf16")
    assert_equals_one_process(ranks, low, tolerance=0.08)


def padded_early(case):
    """The second cp rank has no target at all."""
    tokens, documents = case.samples()
    documents[:, 3:] = -1
    return tokens, documents


def step_and_validation(case):
    engine, (tokens, documents) = case.engine(), padded_early(case)
    samples = Samples(tokens, documents, np.ones_like(tokens, bool))
    return (
        compute_gradients(engine, samples),
        engine.forward(samples, case.objective),
        report(engine, "grad"),
    )


def test_a_rank_without_targets_gives_no_nan(ranks):
    split = case("EtL", cp=2, micro_batch_size=1, mask_documents=True)
    reference = OneProcess(split.setup.architecture, SEED, STD)
    tokens, documents = padded_early(split)
    (loss,) = reference.backward(tokens, documents, MTP_WEIGHT)
    targets = (documents[:, :2] == documents[:, 1:3]).sum()
    for result, ((total,), (count,)), gradients in ranks.run(2, step_and_validation, split):
        assert count == targets
        assert result.loss == pytest.approx(loss) == total / count
        for name, offsets, values, _ in gradients:
            expected = reference.gradients[name].numpy()[region(offsets, values)]
            np.testing.assert_allclose(values, expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"cp": 3}, r"cp=3 does not divide model\.num_heads=4\n.*one of 1, 2, 4\."),
        ({"cp": 4, "tp": 2}, r"the 2 head\(s\) that parallel\.tp=2 leaves.*\n.*one of 1, 2\."),
        ({"cp": 4, "seq_len": 5}, r"split by parallel\.cp=4.*\n.*multiple of 4"),
    ],
)
@pytest.mark.parametrize("model", [{}, LATENT])
def test_a_cp_that_cannot_work_is_refused_with_those_that_do(model, settings, words):
    with pytest.raises(UserError, match=words):
        check_degrees(replace(case("EtL", model=model).setup, **settings))
