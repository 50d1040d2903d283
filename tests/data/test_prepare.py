import errno
import os
import tracemalloc

import numpy as np
import pytest

from data import prepare as writer
from data.prepare import prepare, read_record
from data.reading.records import DocumentReader
from data.reference import reference_paragraphs
from data.tokenizing import batches
from data.tokenizing.tokenizer import load_tokenizer
from support.errors import UserError
from tests.data.helpers import (
    BYTES,
    as_bytes,
    prepared,
    save_tokenizer,
    train_tokenizer,
    write_jsonl,
    write_megatron,
)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_CHARACTERS", 2000)
    monkeypatch.setattr(batches, "_BATCH_PIECES", 500)
    monkeypatch.setattr(batches, "_PIECE_CHARACTERS", 301)
    monkeypatch.setattr(writer, "_INDEX_CHUNK", 97)


def test_the_files_equal_those_of_megatrons_builder_byte_for_byte(tmp_path, small_batches):
    texts = [*reference_paragraphs()[:300], "long " * 3000, "é"]
    prepared(write_jsonl(tmp_path / "a.jsonl", ["", *texts[:5], " \n", None, *texts[5:], ""]))
    write_megatron(tmp_path / "theirs", as_bytes(texts), np.uint16)
    for suffix in (".bin", ".idx"):
        ours, theirs = (tmp_path / f"{name}{suffix}" for name in ("prepared", "theirs"))
        assert ours.read_bytes() == theirs.read_bytes()
    record = read_record(tmp_path / "prepared")
    assert (record.documents, record.empty_documents) == (302, 4)
    assert record.tokens == sum(map(len, as_bytes(texts)))


@pytest.mark.parametrize("kind", ["gpt2", "llama3", "llama2"])
def test_a_long_document_in_pieces_gives_the_tokens_of_the_whole(tmp_path, small_batches, kind):
    backend = train_tokenizer(kind)
    tokenizer = load_tokenizer(save_tokenizer(tmp_path / "t", backend))
    hard = ["1234567" * 200, "x<|endoftext|>" * 200, "it's" * 300, "你好。" * 400, " " * 900 + "a"]
    text = "\n\n".join([*reference_paragraphs()[:200], *hard])
    (tmp_path / "a.txt").write_text(text)
    expected = [*backend.encode(text).ids, tokenizer.eod_id]
    assert prepared(tmp_path / "a.txt", tokenizer) == [expected]
    assert len(list(batches._pieces([text], tokenizer))) > 100
    unknown = expected.count(backend.token_to_id("<unk>"))
    assert read_record(tmp_path / "prepared").unknown_tokens == unknown
    assert bool(unknown) == (kind == "llama2")


def test_ids_above_16_bits_survive(tmp_path):
    backend = train_tokenizer("gpt2")
    definition = backend.to_str().replace(f'"~":{backend.token_to_id("~")}', '"~":70000')
    (tmp_path / "t.json").write_text(definition)
    tokenizer = load_tokenizer(str(tmp_path / "t.json"))
    assert prepared(write_jsonl(tmp_path / "a.jsonl", ["~"]), tokenizer) == [[70000, 0]]


@pytest.mark.system
@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_memory_stays_flat_at_ten_times_the_input(tmp_path, monkeypatch, small_batches, name):
    def peak(documents):
        path = write_jsonl(tmp_path / name, ["a b"] * documents)
        tracemalloc.start()
        prepare(DocumentReader([path], "text"), BYTES, tmp_path / "out", name)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    monkeypatch.setattr("data.reading.text._CHUNK_CHARACTERS", 4096)
    monkeypatch.setattr("data.indexed._CHUNK", 4096)
    peak(1)  # pays for the imports
    assert peak(30_000) < peak(3000) + 100_000


def test_a_failure_leaves_the_earlier_files_and_no_debris(tmp_path, monkeypatch):
    def files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir() if path != source}

    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    source = write_jsonl(tmp_path / "a.jsonl", ["first"])
    prepared(source)
    before = files()
    source.write_text('{"text": "second"}\n{')
    with pytest.raises(UserError, match="line 2"):
        prepared(source)
    with pytest.raises(UserError, match=r"holds no text \(2 empty documents\)"):
        prepared(write_jsonl(source, ["", " "]))
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(UserError, match="No space left"):
        prepared(write_jsonl(source, ["second"]))
    assert files() == before


def test_a_document_that_the_index_cannot_hold_is_refused(tmp_path, monkeypatch, small_batches):
    monkeypatch.setattr(writer, "MAX_DOCUMENT_TOKENS", 5000)
    (tmp_path / "a.txt").write_text("word " * 1001)
    with pytest.raises(UserError, match=r"a\.txt has a document of over 5,000 tokens"):
        prepared(tmp_path / "a.txt")
