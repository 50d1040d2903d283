"""What a run holds out for validation, and that a resumed run keeps it."""

import json
import re
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from conf.schema import DataConfig
from data.corpus import open_corpus
from data.stream import TrainingStream
from data.validation import choose_rows, validation_batches
from model.objectives.next_token import NextTokenLoss
from support.errors import UserError
from tests.data.chat.helpers import chat, write_records
from tests.data.helpers import BYTES, write_jsonl

STORED = Path(__file__).with_name("version_1")
SEQ_LEN = 64


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PIPELOOM_CACHE", str(tmp_path / ".cache"))
    Path("d").mkdir()
    Path("chat.jinja").write_bytes(
        (STORED.with_name("chat") / "version_2/template.jinja").read_bytes()
    )


def opened(*sources, resumed=None, **settings):
    config = DataConfig(list(sources), **{"chat_template": "chat.jinja", **settings})
    return open_corpus(config, BYTES, 257, SEQ_LEN, True, resumed=resumed)


def read(corpus, rows, state=None):
    with closing(TrainingStream(corpus, SEQ_LEN, rows, 0, 0, 1, state)) as stream:
        return stream.next(), json.loads(json.dumps(stream.state()))


def as_text(tokens):
    return bytes(np.where(tokens > 255, ord("$"), tokens)[tokens > 0].tolist()).decode()


def held_out_text(corpus):
    """In the rows that a validation reads."""
    return "".join(
        as_text(samples.tokens[:, 1:][NextTokenLoss().counted(samples, 0, False)])
        for stretch in choose_rows(corpus, SEQ_LEN)
        for samples in validation_batches(corpus, SEQ_LEN, 8, 0, 1, stretch)
    )


def sides(corpus):
    """The <names> in two epochs of training, and those that are validated on."""
    samples, _ = read(corpus, 2 * corpus.training_tokens // SEQ_LEN + 1)
    texts = (
        as_text(samples.tokens[:, :-1] if samples.scored is None else samples.tokens),
        held_out_text(corpus),
    )
    return [Counter(re.findall(r"(\w\d+)>", text)) for text in texts]


def write_chats(path, names):
    return write_records(Path(path), [chat("Say", f"<{name}>") for name in names])


def write_texts(path, names):
    return str(write_jsonl(Path(path), [f"<{name}>".ljust(9, ".") for name in names]))


def names(letter, count):
    return [f"{letter}{number}" for number in range(count)]


@pytest.mark.system
@pytest.mark.parametrize("write", [write_chats, write_texts])
@pytest.mark.parametrize("prepared", [False, True])
def test_every_file_of_a_folder_gives_its_share(cli, write, prepared):
    write("d/a.jsonl", names("a", 400))
    write("d/b.jsonl", names("b", 20))
    if prepared:
        template = ["--chat-template", "chat.jinja"] if write is write_chats else []
        cli("prepare", "d", "--output", "tokens", *template)
    trained, held_out = sides(opened("tokens" if prepared else "d"))
    assert Counter(name[0] for name in held_out) == {"a": 20, "b": 1}
    assert sorted([*trained, *held_out]) == sorted(names("a", 400) + names("b", 20))


def test_each_of_a_few_books_holds_out_its_end():
    for letter, length in {"a": 1999, "b": 199, "c": 999}.items():
        Path(f"d/{letter}.txt").write_text(letter * length)
    corpus = opened("d")
    assert held_out_text(corpus) == "a" * 98 + "$" + "b" * 9 + "$" + "c" * 49 + "$"
    epoch = as_text(read(corpus, 48)[0].tokens[:, :-1])[: corpus.training_tokens]
    assert Counter(epoch) == {"a": 1900, "b": 190, "c": 950}


def test_a_single_file_of_text_holds_out_its_end():
    assert list(sides(opened(write_texts("a.jsonl", names("a", 400))))[1]) == names("a", 400)[380:]


def test_kinds_of_conversation_that_alternate_are_all_validated_on():
    source = write_chats("a.jsonl", [f"{'abcd'[n % 4]}{n}" for n in range(160)])
    assert Counter(name[0] for name in sides(opened(source))[1]) == dict.fromkeys("abcd", 2)


def test_copies_of_a_conversation_stay_on_one_side_also_across_sources():
    first = write_chats("a.jsonl", names("a", 100) * 3)
    second = write_chats("b.jsonl", names("b", 7) + names("a", 100))
    trained, held_out = sides(opened(first, second))
    assert held_out and set(held_out.values()) == {4} and not trained & held_out
    assert len(trained) + len(held_out) == 107
    with pytest.raises(UserError, match=r"nothing to validate on.*\nAdd a second conversation"):
        opened(write_chats("c.jsonl", ["c1"] * 9))


@pytest.mark.parametrize("write", [write_chats, write_texts])
def test_a_new_run_resumes_on_its_split_and_tells_of_another_share(write):
    write("d/a.jsonl", names("a", 90))
    write("d/b.jsonl", names("b", 40))
    corpus = opened("d")
    _, state = read(corpus, 3)
    resumed = opened("d", resumed=state)
    assert resumed == corpus and resumed.check_resume(state) == []
    assert read(resumed, 30, state)[0].tokens.tolist() == read(corpus, 33)[0].tokens[3:].tolist()
    smaller = opened("d", resumed=state, validation_fraction=0.02)
    assert "may have been trained on" in smaller.check_resume(state)[0]


def test_a_resume_names_what_gives_a_source_other_tokens():
    source = write_chats("a.jsonl", names("a", 9))
    _, state = read(opened(source), 1)
    template = Path("chat.jinja").read_text()
    Path("chat.jinja").write_text(f"Be brief. {template}")
    with pytest.raises(UserError, match=r"^the chat template has changed"):
        opened(source, resumed=state).check_resume(state)
    Path("chat.jinja").write_text(template)
    write_chats(source, names("b", 9))
    with pytest.raises(UserError, match=r"^the content of a\.jsonl has changed"):
        opened(source, resumed=state).check_resume(state)
    source = write_records(Path("b.jsonl"), [{"text": "one " * 99, "body": "two " * 99}])
    _, state = read(opened(source, text_key="body"), 1)
    with pytest.raises(UserError, match=r"text_key has changed.*\nSet data\.text_key=body"):
        opened(source, resumed=state).check_resume(state)


@pytest.mark.parametrize("name", json.loads((STORED / "runs.json").read_text()))
def test_a_run_of_an_earlier_release_keeps_its_files_split_and_samples(monkeypatch, name):
    """That release's own code stored a state, the rows after it, and the held-out tokens."""
    run, template = (
        json.loads((STORED / "runs.json").read_text())[name],
        Path("chat.jinja").absolute(),
    )
    monkeypatch.chdir(STORED)
    state = run["state"]
    for expected in run["next_rows"]:  # later checkpoints keep the rules too
        corpus = opened(
            *run["sources"],
            resumed=state,
            validation=run["validation"],
            validation_fraction=0.2,
            text_key="text",
            chat_template=str(template),
        )
        assert corpus.check_resume(state) == []
        assert held_out_text(corpus) == run["held_out"]
        samples, state = read(corpus, 2, state)
        assert as_text(samples.tokens) == expected


def test_a_start_token_for_conversations_alone_is_refused_unless_the_run_had_it():
    chats, texts = write_chats("a.jsonl", names("a", 9)), write_texts("b.jsonl", names("b", 40))
    with pytest.raises(UserError, match=r"data\.add_bos has no effect"):
        opened(chats, add_bos="false")
    assert opened(chats, texts, add_bos="false") == opened(chats, texts)
    assert opened(chats, add_bos="false", resumed=read(opened(chats), 1)[1]) == opened(chats)
