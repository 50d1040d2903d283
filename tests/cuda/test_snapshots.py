"""Checkpoints of tensors on a GPU."""

import pytest

from checkpoint.load import load_newest
from tests.checkpoint import runs
from tests.checkpoint.runs import alone, filled, saver, state_at
from tests.checkpoint.test_save import assert_snapshots_reuse_their_buffers

pytestmark = pytest.mark.real_gpu


def test_snapshots_reuse_their_pinned_buffers(monkeypatch):
    assert_snapshots_reuse_their_buffers("cuda", monkeypatch)


@pytest.mark.parametrize("async_save", [False, True])
def test_tensors_on_a_gpu_are_saved_and_loaded(tmp_path, async_save):
    def moved(tensors, device):
        return {
            kind: [piece._replace(tensor=piece.tensor.to(device)) for piece in pieces]
            for kind, pieces in tensors.items()
        }

    writer, loaded = saver(tmp_path, async_save=async_save), moved(runs.blank(), "cuda")
    writer.save(state_at(1), moved(filled(1), "cuda"))
    writer.wait()
    load_newest(tmp_path, loaded, 0, alone, pytest.fail)
    runs.assert_holds(moved(loaded, "cpu"), 1)
