import threading

import torch

from benchmarks.rounds import alternate, paired_ratio
from benchmarks.tensor_memory import MIB, tensor_memory


def mebibytes(count):
    return torch.empty(count * MIB, dtype=torch.uint8)


def test_peak_counts_what_is_alive_at_once():
    with tensor_memory() as memory:
        kept = mebibytes(1)
        mebibytes(4)
        mebibytes(2)
    assert memory.peak_bytes == kept.nbytes + 4 * MIB


def test_peak_leaves_out_older_tensors():
    older = [mebibytes(8)]
    with tensor_memory():
        older.append(mebibytes(8))
    with tensor_memory() as memory:
        older.clear()
        mebibytes(2)
    assert memory.peak_bytes == 2 * MIB


def test_peak_counts_temporaries_inside_an_operator():
    values = torch.zeros(MIB // 4)
    with tensor_memory() as memory:
        values.logsumexp(0)
    assert memory.peak_bytes >= MIB


def test_peak_sees_frees_on_other_threads():
    with tensor_memory() as memory:
        for _ in range(3):
            thread = threading.Thread(target=[mebibytes(2)].clear)
            thread.start()
            thread.join()
    assert memory.peak_bytes == 2 * MIB


def test_every_contender_runs_once_a_round_in_changing_order():
    calls = []
    contenders = {name: lambda name=name: calls.append(name) or len(calls) for name in "abc"}
    results = alternate(contenders, rounds=6, warmup=1)
    orders = ["".join(calls[start : start + 3]) for start in range(3, 21, 3)]
    assert sorted(orders) == ["abc", "acb", "bac", "bca", "cab", "cba"]
    assert [calls[call - 1] for call in results["b"]] == ["b"] * 6


def test_pairing_cancels_drift_and_the_median_ignores_an_outlier():
    drift = [1 + number for number in range(20)]
    slower = [time * (1.4 + 0.01 * number) for number, time in enumerate(drift)]
    slower[-1] *= 50
    ratio = paired_ratio(slower, drift)
    assert 1.4 < ratio.low < ratio.median < ratio.high < 1.6
    assert round(ratio.median, 3) == 1.495
