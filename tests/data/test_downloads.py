"""Data as it is downloaded: which files of a folder or glob are read."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from conf.schema import DataConfig
from data.corpus import open_corpus
from data.reading.files import text_files
from data.stream import TrainingStream
from data.validation import validation_batches
from support.errors import UserError
from tests.data.helpers import (
    BYTES,
    EOD,
    corpus_of,
    numbered,
    read_megatron,
    write_jsonl,
    write_megatron,
)


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PIPELOOM_CACHE", str(tmp_path / ".cache"))


def make(names):
    """Files under d/, each of which holds its own name as its one document."""
    for name in names.split():
        path, table = Path("d", name), pa.table({"text": [name]})
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".parquet":
            pq.write_table(table, path)
        elif path.suffix == ".arrow":
            with pa.ipc.new_stream(path, table.schema) as file:
                file.write_table(table)
        elif path.suffix == ".jsonl":
            write_jsonl(path, [name])
        elif path.name == "state.json":
            path.write_text(json.dumps({"_data_files": [{"filename": "data-0.arrow"}]}))
        else:
            path.write_text(name)


def names_in(parts):
    documents = [ids for part in parts for ids in read_megatron(part.source.prefix)]
    return " ".join(bytes(ids[:-1]).decode() for ids in documents)


def steps_of(corpus, steps, state=None):
    with closing(TrainingStream(corpus, 4, 2, 0, 0, 1, state)) as stream:
        return [stream.next().tokens.tolist() for _ in range(steps)], stream.state()


@pytest.mark.parametrize(
    ("entry", "wanted", "unwanted"),
    [
        ("d", "data/train-0.parquet", "README.md data/test-0.parquet data/validation-0.parquet"),
        ("d/**/*", "data/train-0.parquet", "README.md LICENSE data/test-0.parquet"),
        ("d/*.parquet", "0.parquet", "test.parquet"),
        ("d", "0.parquet", "dataset_info.json README_zh.md"),
        ("d", "test/train-00000-of-00001.parquet", "test/test-00000-of-00001.parquet"),
        ("d", "latest.jsonl train/unit-test.jsonl", "val.jsonl c4-dev.0.jsonl"),
        ("d", "chats.jsonl dev_ops.jsonl unit_test_writing.jsonl", "chats_test.jsonl"),
        ("d", "train.jsonl unit_test_writing.jsonl", "test_seen.jsonl gsm8k_test_v2.jsonl"),
        ("d", "code_review.jsonl", "code_test_review.jsonl eval_set.jsonl"),
        ("d", "cooking.jsonl software_testing.jsonl web_dev.jsonl", "cooking_dev.jsonl"),
        ("d", "strength_training.jsonl test_prep.jsonl", ""),
        ("d", "train_code.jsonl train_math.jsonl", ""),
        ("d", "de/train-00000-of-00001-0a.parquet en/train-00000-of-00001-fe.parquet", ""),
        ("d", "wiki.train.txt", "wiki.test.txt wiki.valid.txt README.md"),
        ("d", "a-test-pilot.txt dune.txt the-train.txt", "README.md"),
        ("d", "README.md eval.md install.md", "a.py"),
        ("d/*/README.md", "a/README.md b/README.md", ""),
        ("d/README.md", "README.md", ""),
        ("d", "a-train.arrow", "cache-1f.arrow dataset_info.json"),
        (
            "d",
            "train/data-0.arrow",
            "dataset_dict.json train/state.json train/dataset_info.json train/stale.arrow "
            "test/data-0.arrow test/state.json test/dataset_info.json",
        ),
        ("d/**", "README.md a.py lib/b.cpp tests/test_a.py train.py", "lib/a.pyc package.json"),
        ("d/**/*", "a.py lib/b.rs", "lib/logo.png"),
    ],
)
def test_only_the_training_text_is_read_and_the_rest_is_named(entry, wanted, unwanted):
    make(f"{wanted} {unwanted}")
    notices = []
    assert names_in(corpus_of(entry, notices=notices).training) == wanted
    assert all(Path(name).name in " ".join(notices) for name in unwanted.split())


@pytest.mark.parametrize(
    "form", ["data/{}-00000-of-00001-a0f.parquet", "{}/data-00000-of-00001.arrow", "{}.jsonl"]
)
def test_a_user_chooses_between_training_splits_and_the_choices_work(form):
    make(" ".join(form.format(split) for split in ("train_gen", "train_sft", "test_sft")))
    with pytest.raises(UserError, match=r"d has several splits .*: train_gen, train_sft") as caught:
        corpus_of("d")
    choices = str(caught.value).split("'")[1::2]
    found = [names_in(corpus_of(choice).training) for choice in choices]
    assert found == [form.format("train_gen"), form.format("train_sft")]


def test_a_folder_of_unreadable_data_is_not_taken_for_its_readme():
    make("README.md train.xlsx")
    with pytest.raises(UserError, match=r"no text to read \(files: README.md, train.xlsx"):
        corpus_of("d")


def test_a_saved_data_set_that_lacks_a_shard_is_refused():
    make("state.json dataset_info.json data-1.arrow")
    with pytest.raises(UserError, match=r"data-0\.arrow is missing"):
        text_files(["d"])
    Path("d/state.json").write_text("{")
    with pytest.raises(UserError, match=r"cannot read the list of files in d/state\.json"):
        text_files(["d"])


def test_one_folder_gives_each_use_its_split():
    make("README.md train.jsonl test.jsonl validation.jsonl")
    corpus = corpus_of("d", validation=["d"])
    assert (names_in(corpus.training), names_in(corpus.validation)) == (
        "train.jsonl",
        "validation.jsonl",
    )
    Path("d/validation.jsonl").unlink()
    assert names_in(corpus_of("d", validation=["d"]).validation) == "test.jsonl"
    assert names_in(corpus_of("d/test.jsonl").training) == "test.jsonl"
    Path("d/train.jsonl").unlink()
    notices = []
    assert names_in(corpus_of("d", notices=notices).training) == "test.jsonl"
    assert "d has no training split, so its other splits are read: test.jsonl" in notices


def test_files_that_are_validated_on_are_held_out_of_a_source():
    make("a.jsonl b.jsonl")
    Path("link.jsonl").symlink_to("d/b.jsonl")
    notices = []
    corpus = corpus_of("d", validation=["link.jsonl"], notices=notices)
    assert (names_in(corpus.training), names_in(corpus.validation)) == ("a.jsonl", "b.jsonl")
    assert "d: held out 1 file of data.validation: b.jsonl" in notices
    for source in ("d/a.jsonl", "d"):
        with pytest.raises(UserError, match=f"data.validation reads all that {source} trains on"):
            corpus_of(source, validation=["d"])


def test_a_sheet_in_a_folder_is_read_unless_it_only_describes_the_data():
    make("a.txt")
    Path("d/b.csv").write_text("text\nb.csv\n")
    Path("d/index.csv").write_text("file,year\na.txt,1999\n")
    assert names_in(corpus_of("d", notices=(notices := [])).training) == "a.txt b.csv"
    assert "d: left out 1 file: index.csv" in notices


@pytest.mark.parametrize("cache_dir", [None, "an empty cache"])
@pytest.mark.parametrize(
    ("read_then", "others"),
    [("README.md a.jsonl b.jsonl test.jsonl", "new.arrow"), ("README.md", "train.xlsx")],
)
def test_a_run_of_the_first_release_resumes_on_its_files(read_then, others, cache_dir):
    """That release read the README, all splits and the validation files, but no Arrow."""
    make(f"{read_then} {others}")
    then = corpus_of(str(write_jsonl(Path("then.jsonl"), read_then.split())))
    unbroken, _ = steps_of(then, 9)
    state = steps_of(then, 3)[1] | {"version": 1}
    shutil.move("d", "moved")
    settings = {"validation": ["moved/b.jsonl"] * ("b.jsonl" in read_then), "cache_dir": cache_dir}
    for step in (3, 6):
        notices = []
        corpus = corpus_of("moved", resumed=state, notices=notices, **settings)
        assert any("keeps this run's files" in notice for notice in notices)
        samples, state = steps_of(corpus, 3, state)
        assert samples == unbroken[step : step + 3]


def test_a_new_run_resumes_on_its_own_choice_and_prepares_no_other():
    make("README.md train.jsonl test.jsonl")
    corpus, notices = corpus_of("d"), []
    _, state = steps_of(corpus, 1)
    assert corpus_of("d", resumed=state, notices=notices) == corpus
    assert not any(notice.startswith("Prepared") for notice in notices)
    assert corpus_of("d", resumed=state, cache_dir="empty").fingerprint == corpus.fingerprint


def test_shards_of_other_splits_are_left_out_unless_the_run_began_with_them():
    Path("d").mkdir()
    names = [f"d/{name}" for name in ("web_train_0", "web_train_1", "web_val_0")]
    for number, name in enumerate(names):
        write_megatron(name, numbered(9, 100 * number))

    def trained_on(**settings):
        corpus = corpus_of("d", validation=[names[1]], **settings)
        return [part.source.name for part in corpus.training]

    assert trained_on() == names[:1]
    assert trained_on(resumed=steps_of(corpus_of(names[0]), 1)[1]) == names[:1]
    assert trained_on(resumed=steps_of(corpus_of(*names), 1)[1]) == names


def test_a_short_and_an_empty_shard_do_not_stop_a_folder():
    make("README.md")
    for name, documents in {"a": [range(10, 31)], "b": [[1, 2]], "c": []}.items():
        write_megatron(f"d/{name}", documents)
    notices = []
    samples, _ = steps_of(corpus_of("d", notices=notices), 12)
    assert [1, 2, 1, 2, 1] in [row for step in samples for row in step]
    assert notices == [
        "d: left out 1 empty shard: d/c",
        "d/b is shorter than a sample, so it repeats within one",
    ]
    with pytest.raises(UserError, match="d/c holds no tokens"):
        corpus_of("d/c")


@pytest.mark.parametrize(
    ("last", "mask", "expected"),
    [
        (5, True, [0, 0, 1, 1, 1, 2, 2, 2, 3]),
        (5, False, [0, 0, 0, 0, 0, 0, 0, 0, 1]),
        (999, True, [0, 0, 0, 0, 0, 0, 0, 0, 1]),  # of another tokenizer, in which 256 is a word
    ],
)
def test_packed_documents_are_cut_at_end_tokens(last, mask, expected):
    entry = [1, EOD, 2, 3, EOD, 4, last, EOD]
    packed, twice = write_megatron("packed", [entry]), write_megatron("twice", [entry] * 2)
    corpus = corpus_of(packed, validation=[twice], mask_documents=mask)
    with closing(TrainingStream(corpus, 8, 1, 0, 0, 1)) as stream:
        assert stream.next().documents.tolist() == [expected]
    assert next(validation_batches(corpus, 8, 1, 0, 1)).documents.tolist() == [expected]


def test_a_masked_run_keeps_the_cuts_that_it_began_with():
    config = DataConfig([write_megatron("packed", [[1, EOD, 2, 3, EOD] * 9])], mask_documents=True)

    def resume(state, was_masked=True):
        return open_corpus(config, BYTES, 257, 4, False, resumed=state, was_masked=was_masked)

    _, ours = steps_of(resume(None), 1)
    released = {key: ours[key] for key in ("version", "positions", "weights", "drawn")}
    assert resume(ours).end_id == resume(released, was_masked=False).end_id == EOD
    _, later = steps_of(resume(released), 1, released)
    assert resume(released).end_id is resume(later).end_id is None
