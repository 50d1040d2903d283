"""A rank's cost follows its own share, and a faulty index never fills a piece."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from checkpoint.damage import DamagedCheckpoint, checksum
from checkpoint.index import INDEX
from checkpoint.load import load, load_newest
from checkpoint.manifest import read_manifest
from checkpoint.shards import check_index, slices_in
from checkpoint.slices import Slice
from model.pieces import Piece
from tests.checkpoint import runs
from tests.checkpoint.runs import alone, blank, filled

RANKS = 24


def shares(step, size=RANKS, **split):
    return [filled(step, rank=rank, **(split or {"dp": size})) for rank in range(size)]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("checkpoint.index.PAGE_ENTRIES", 2)  # for trees of several levels
        steps = {1: shares(1, tp=2, dp=RANKS // 2)}
        return runs.save_from_threads(tmp_path_factory.mktemp("original"), steps)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "checkpoints" / original.name)


@pytest.mark.parametrize("split", [{}, {"rank": 1, "tp": 2}, {"rank": 3, "dp": 7}], ids=str)
def test_deep_trees_load_in_any_split(original, split):
    tensors = blank(**split)
    load(original, tensors, alone)
    runs.assert_holds(tensors, 1)


def test_a_rank_touches_no_other_ranks_file(original, monkeypatch):
    touched = set()

    def watched(function):
        def call(path, *arguments, **options):
            touched.add(Path(str(path)).name)
            return function(path, *arguments, **options)

        return call

    tensors = blank(rank=5, tp=2, dp=RANKS // 2)
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", watched(os.stat))
        patch.setattr(Path, "open", watched(Path.open))
        load(original, tensors, alone)
        leads = iter([[None, [original.name]]])

        def beside_rank_0(outcome):
            return [next(leads, [None, None]), outcome]

        load_newest(original.parents[1], tensors, 5, beside_rank_0, pytest.fail)
    assert touched == {"manifest.json", INDEX, "rank_00005.safetensors"}
    runs.assert_holds(tensors, 1)


@pytest.mark.system
def test_a_rank_reads_little_of_a_large_index(tmp_path):
    large, name = replace(runs.TINY, vocab_size=1 << 13), "lm_head.weight"
    weights = blank(architecture=large, kinds=["weight"])["weight"]
    rows = [Piece(name, (row, 0), torch.full((1, 8), float(row))) for row in range(1 << 13)]
    writer = runs.saver(tmp_path)
    writer.save(runs.state_at(1, large), {"weight": weights, "average": rows})
    index = read_manifest(writer.wait()).index
    wanted = Slice("average", name, rows[5000].box)
    before = psutil.Process().io_counters().read_chars
    ((place,),) = index.find([wanted])
    read = psutil.Process().io_counters().read_chars - before
    assert place == (wanted.box, "rank_00000.safetensors")
    assert 0 < read < index.size / 40


def test_ranks_gather_a_few_bytes_each(tmp_path):
    sent = []
    writer = runs.saver(tmp_path, gather=lambda value: sent.append(value) or alone(value))
    writer.save(runs.state_at(1), filled(1))
    assert 0 < len(json.dumps(sent)) < 200


def test_the_index_is_built_again_only_when_a_box_has_changed(tmp_path, monkeypatch):
    headers = []

    def counted(path, record):
        headers.append(path)
        return slices_in(path, record)

    monkeypatch.setattr("checkpoint.save.slices_in", counted)
    steps = {1: shares(1, 2), 2: shares(2, 2), 3: shares(3, 2, tp=2)}
    newest = runs.save_from_threads(tmp_path, steps)
    assert len(headers) == 2 * 2
    for step in steps:
        runs.assert_loads(newest.with_name(f"step_{step:08d}"), step)


def test_a_flip_of_any_byte_of_the_index_is_found(folder):
    size = (folder / INDEX).stat().st_size
    for position in [0, *range(size - 1, 0, -size // 10)]:
        runs.flip_byte(folder / INDEX, position)
        with pytest.raises(DamagedCheckpoint, match=f"{INDEX} fails its checksum"):
            load(folder, blank(), alone)
        with pytest.raises(DamagedCheckpoint, match=f"{INDEX} fails its checksum"):
            check_index(read_manifest(folder))
        runs.flip_byte(folder / INDEX, position)


def test_a_resume_passes_over_damage_in_a_file_that_no_rank_reads(folder, tmp_path):
    (folder / "rank_00023.safetensors").unlink()
    with pytest.raises(DamagedCheckpoint, match=r"rank_00023\.safetensors is missing"):
        load_newest(tmp_path, blank(tp=2, dp=RANKS // 2), 0, alone)


def replace_root(folder, entries):
    """Give the final norm's weight another page, under checksums that fit."""
    old, page = (folder / INDEX).read_bytes(), json.dumps(entries).encode()
    (folder / INDEX).write_bytes(old + page)

    def change(document):
        document["index"] = {"size": len(old + page), "checksum": checksum(old + page)}
        document["kinds"]["norm.weight"]["weight"] = [len(old), len(page), checksum(page)]

    runs.edit_manifest(folder, change, reseal=True)


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ([], "weight norm.weight do not cover"),
        ([[[0], [7], 0]], "do not cover"),
        ([[[0], [8], 0], [[7], [1], 0]], "exactly once"),
        ([[[0], [9], 0]], "outside its tensor"),
        ([[[0], [8], 1]], "names rank_00001.safetensors"),
        ([[[0], [4], 0], [[4], [4], 0]], "disagree on weight/norm.weight@0"),
        ([[[0], [8], [0, 10**15, ""]]], "outside the file"),
        ([[[0], [8], None]], "is malformed"),
    ],
)
def test_a_wrong_page_is_named_even_under_a_fitting_checksum(tmp_path, entries, words):
    folder = runs.save(tmp_path, 1)
    replace_root(folder, entries)
    with pytest.raises(DamagedCheckpoint, match=words):
        load(folder, blank(), alone)
    with pytest.raises(DamagedCheckpoint, match=words):
        check_index(read_manifest(folder))
