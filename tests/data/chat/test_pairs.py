"""Preference pairs in other trainers' forms, and their rows."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from conf.schema import DataConfig
from data.chat.pairs import PairReader, encode_pairs, holds_pairs
from data.corpus import open_corpus
from data.stream import TrainingStream
from data.tokenizing.tokenizer import load_tokenizer
from support.errors import UserError
from tests.data.chat.helpers import chat, chat_tokenizer, encoder_of, trained_texts, write_records

ASKED, GOOD, BAD = chat("Why?", "Because.")["messages"][:1], "Because.", "No idea."
REPLIES = {
    key: [{"role": "assistant", "content": text}]
    for key, text in {"chosen": GOOD, "rejected": BAD}.items()
}
WHOLE = {key: ASKED + reply for key, reply in REPLIES.items()}
PLAIN = {"prompt": "It is", "chosen": " so red", "rejected": " so blue"}
FORMS = {
    "trl": {"prompt": ASKED, **REPLIES},
    "trl-implicit": WHOLE,
    "ultrafeedback": {"prompt": "Why?", **WHOLE, "messages": WHOLE["chosen"], "score_chosen": 9},
    "text-prompt": {"prompt": "Why?", **REPLIES},
    "text-replies": {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
    "orca": {"system": "", "question": "Why?", "chosen": GOOD, "rejected": BAD},
    "alpaca": {"instruction": "Why?", "input": "", "chosen": GOOD, "rejected": BAD},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Why?"}],
        "chosen": {"from": "gpt", "value": GOOD},
        "rejected": {"from": "gpt", "value": BAD},
    },
    "empty-system": {"system": "", "prompt": "Why?", "chosen": GOOD, "rejected": BAD},
    "swift": {"messages": WHOLE["chosen"], "rejected_response": BAD},
    "swift-messages": {"messages": WHOLE["chosen"], "rejected_messages": WHOLE["rejected"]},
    "swift-query": {"query": "Why?", "response": GOOD, "rejected_response": BAD},
}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    chat_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return encoder_of(str(folder))


def read(encoder, path):
    assert holds_pairs([path], "auto")
    (pair,) = encode_pairs(encoder, PairReader([path], "auto"))
    tokenizer = encoder.template.tokenizer
    return tokenizer.decode(pair.tokens), trained_texts(tokenizer, pair.tokens, pair.trained)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pair(encoder, tmp_path, form, suffix):
    write_records(path := tmp_path / f"pairs.{suffix}", [record := FORMS[form]])
    if suffix == "csv":
        cells = [each if isinstance(each, str) else json.dumps(each) for each in record.values()]
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file).writerows([list(record), cells])
    prompt, end = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n", "<|im_end|>\n"
    assert read(encoder, path) == (
        prompt + GOOD + end + prompt + BAD + end,
        [GOOD + end, BAD + end],
    )


def test_a_prompt_is_kept_before_sides_that_begin_with_a_question(encoder, tmp_path):
    write_records(
        path := tmp_path / "pairs.jsonl", [{"prompt": chat("Hi", "Ho")["messages"], **WHOLE}]
    )
    text, replies = read(encoder, path)
    assert text.count("Ho") == 2 and replies == [f"{GOOD}<|im_end|>\n", f"{BAD}<|im_end|>\n"]


def test_a_plain_pair_that_is_marked_bad_is_left_out(tmp_path):
    write_records(path := tmp_path / "pairs.jsonl", [{**PLAIN, "label": False}])
    assert [pair.sides for pair in PairReader([path], "auto")] == [()]


def test_earlier_replies_belong_to_the_prompt(encoder, tmp_path):
    record = {"system": "Be brief.", "history": [["Hi", "Hello"]], **FORMS["alpaca"]}
    write_records(path := tmp_path / "pairs.jsonl", [record])
    text, replies = read(encoder, path)
    assert text.count("Be brief.") == text.count("Hello") == 2
    assert replies == [f"{GOOD}<|im_end|>\n", f"{BAD}<|im_end|>\n"]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "It is", "chosen": " red", "rejected": " not"},
        {"chosen": "It is red", "rejected": "It is not"},
    ],
)
def test_plain_text_gets_an_end_token_and_no_template(encoder, tmp_path, record):
    write_records(path := tmp_path / "pairs.jsonl", [record])
    assert read(encoder, path) == ("<s>It is red</s><s>It is not</s>", [" red</s>", " not</s>"])


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (chat("Why?", GOOD), "line 2: this is no preference pair"),
        ({**FORMS["orca"], "rejected": None}, "no preference pair"),
        ({"chosen": WHOLE["chosen"], "rejected": chat("How?", BAD)["messages"]}, "do not part"),
        ({**FORMS["orca"], "images": ["a.png"]}, "it has images"),
        ({**PLAIN, "images": ["a.png"]}, "it has images"),
        ({**PLAIN, "prompt": None}, "has no prompt"),
        ({"Frage": "Why?", "chosen": GOOD, "rejected": BAD}, "has no prompt .it has: Frage"),
    ],
)
def test_a_bad_record_is_refused_with_its_place(encoder, tmp_path, record, words):
    write_records(path := tmp_path / "pairs.jsonl", [FORMS["orca"], record])
    with pytest.raises(UserError, match=words):
        list(encode_pairs(encoder, PairReader([path], "auto")))


def rows_of(source, seq_len):
    config = DataConfig(sources=[str(source)], validation_fraction=0)
    corpus = open_corpus(config, load_tokenizer("bytes"), 257, seq_len, False, pairs=True)
    stream = TrainingStream(corpus, seq_len, corpus.training[0].packing.rows, 0, 0, 1)
    samples = stream.next()
    stream.close()
    assert (samples.documents[:, -1] == -1).all()  # so every token is an input
    return sorted(
        tuple(bytes(tokens[documents == n][:-1].tolist()).decode() for n in (first, first + 1))
        for tokens, documents in zip(samples.tokens, samples.documents, strict=True)
        for first in range(0, documents.max(), 2)
    )


def test_an_epoch_has_each_pair_whole_and_leaves_out_what_fits_no_row(tmp_path):
    records = [{"prompt": "p", "chosen": "c" * n, "rejected": "r" * (n // 2)} for n in range(1, 16)]
    write_records(path := tmp_path / "pairs.jsonl", records)
    expected = [("p" + each["chosen"], "p" + each["rejected"]) for each in records[:13]]
    assert rows_of(path, 23) == sorted(expected)


def test_prepared_pairs_of_version_3_stay_readable(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "version_3", tmp_path / "stored")
    assert rows_of(tmp_path / "stored/pairs", 32) == [
        ("1+1=2", "1+1=3"),
        ("Up is high", "Up is low"),
    ]
