"""Where templates come from, their traps, and the conversations that they cannot write."""

import json
import re
from pathlib import Path

import pytest

from support.errors import UserError
from tests.data.chat.helpers import (
    CHATML,
    CONVERSATIONS,
    TOOLS,
    calling,
    chat,
    chat_corpus,
    chat_tokenizer,
    encoded,
    encoder_of,
    replies_in,
    trl_template,
    write_records,
)

TWO = chat("Hi", "Hello.", "Bye", "So long.")


def stock(tmp_path, family, **settings):
    return encoder_of(chat_tokenizer(tmp_path / family, trl_template(family), **settings))


def test_the_end_token_is_trained_also_where_it_is_the_pad_token(tmp_path):
    encoder = stock(tmp_path, "smollm2", eos_token="<|im_end|>", pad_token="<|im_end|>")
    assert replies_in(encoder, TWO) == ["Hello.<|im_end|>", "So long.<|im_end|>"]


def test_bos_comes_once_if_both_the_template_and_the_tokenizer_write_it(tmp_path):
    encoder = stock(tmp_path, "llama3")
    (bos,) = encoder.template.tokenizer.start_ids
    tokens = encoded(encoder, TWO).tokens
    assert tokens[0] == bos and tokens.count(bos) == 1


def test_a_token_that_joins_the_header_and_the_reply_is_trained(tmp_path):
    folder = chat_tokenizer(tmp_path, CHATML.replace("}}\n{{", "}}: {{").replace("t\n{%", "t: {%"))
    assert replies_in(encoder_of(folder), chat("Hi", "the end")) == [" the end<|im_end|>"]


def test_replies_are_found_where_a_later_turn_changes_an_earlier_one(tmp_path):
    record = chat("Hi", "<think>Old.</think>Hello.", "Bye", "<think>New.</think>So long.")
    encoder = stock(tmp_path, "qwen3")
    last = "<think>\nNew.\n</think>\n\nSo long.<|im_end|>"
    assert replies_in(encoder, record) == ["Hello.<|im_end|>", last]
    assert encoded(encoder, record).remarks == ["dropped_reasoning"]


@pytest.mark.parametrize("template", ["smollm2", "smollm2_training"])
@pytest.mark.parametrize("off", [{"loss": False}, {"weight": 0}])
def test_a_reply_can_be_left_untrained(tmp_path, template, off):
    record = chat("Hi", "Hello.", "Bye", "So long.")
    record["messages"][1] |= off
    (reply,) = replies_in(stock(tmp_path, template), record)
    assert reply.strip() == "So long.<|im_end|>"


def test_the_end_token_is_trained_where_a_tag_closes_before_it(tmp_path):
    tagged = "{% if m.role == 'assistant' %}{% generation %}>{{ m.content }}{% endgeneration %}"
    template = CHATML.replace("{{ m.content }}", tagged + "{% else %}{{ m.content }}{% endif %}")
    encoder = encoder_of(chat_tokenizer(tmp_path, template))
    assert replies_in(encoder, chat("Hi", "Hello.")) == [">Hello.<|im_end|>"]


def test_a_template_of_plain_words_works_with_bytes(tmp_path):
    (tmp_path / "t").write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content }} END\n{% endfor %}"
    )
    encoder = encoder_of("bytes", str(tmp_path / "t"))
    assert replies_in(encoder, TWO) == ["Hello. END", "So long. END"]
    assert encoder.endings.stop_ids() == []


def test_replies_in_a_row_are_each_trained(tmp_path):
    record = calling({"city": "Oslo"})
    record["messages"].insert(1, {"role": "assistant", "content": "Let me see."})
    first, call, last = replies_in(stock(tmp_path, "qwen2_5"), record)
    assert (first, last) == ("Let me see.<|im_end|>", "Yes, it is.<|im_end|>")
    assert call.startswith("<tool_call>") and call.endswith("</tool_call><|im_end|>")


def test_arguments_in_a_string_are_encoded_once(tmp_path):
    encoder = stock(tmp_path, "qwen2_5")
    assert '"arguments": {"city": "Oslo"}' in replies_in(encoder, calling('{"city": "Oslo"}'))[0]


@pytest.mark.parametrize(
    ("family", "stops"),
    [("gptoss", ["<|return|>", "<|call|>"]), ("glm4moe", ["<|user|>", "<|observation|>"])],
)
def test_generation_stops_at_the_end_of_a_reply_or_call(tmp_path, family, stops):
    encoder = stock(tmp_path, family)
    assert encoder.endings.stop_ids() == [encoder.template.tokenizer.vocabulary[s] for s in stops]


def test_the_template_is_found_wherever_transformers_keeps_it(tmp_path):
    def start_of(folder, record=TWO, path=None):
        encoder = encoder_of(folder, path)
        return encoder.template.tokenizer.decode(encoded(encoder, record).tokens)[:4]

    listed = [
        {"name": "default", "template": f"list{CHATML}"},
        {"name": "tool_use", "template": f"tool{{{{ tools }}}}{CHATML}"},
    ]
    folder = chat_tokenizer(tmp_path / "own", CHATML, chat_template=listed)
    assert start_of(folder) == "list"
    assert start_of(folder, TWO | {"tools": [{"name": "f"}]}) == "tool"
    Path(folder, "chat_template.jinja").write_text(f"file{CHATML}")
    assert start_of(folder) == "file"
    (tmp_path / "mine.txt").write_text(f"mine{CHATML}\n", "utf-16", newline="\r\n")
    assert start_of(folder, path=str(tmp_path / "mine.txt")) == "mine"
    (tmp_path / "a.json").write_text(json.dumps({"chat_template": f"json{CHATML}"}))
    assert start_of(folder, path=str(tmp_path / "a.json")) == "json"


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        ("\n{% for %}", "is broken in line 2"),
        ("{{ messages[0].content }}", "leaves out the replies"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "has no end to a reply"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_work_names_the_setting(tmp_path, template, problem):
    source = write_records(tmp_path / "a.jsonl", [TWO])
    with pytest.raises(UserError, match=rf"{problem}.*\n.*data\.chat_template"):
        chat_corpus(chat_tokenizer(tmp_path / "tokenizer", template), source)


@pytest.mark.parametrize(
    ("template", "record", "problem"),
    [
        (CHATML, CONVERSATIONS["tools"], "leaves out the tools"),
        (CHATML, {"messages": calling({})["messages"]}, "leaves out a tool call of message 2"),
        (CHATML, CONVERSATIONS["reasoning"], "leaves out the reasoning of message 4"),
        (
            CHATML.replace("messages", "messages if m.role != 'system'"),
            CONVERSATIONS["system"],
            r"leaves out message 1 \(system\)",
        ),
        (CHATML.replace("m.content", "m.content[:20]"), chat("Hi", "la " * 9), "changes message 2"),
        (trl_template("gemma"), CONVERSATIONS["system"], "System role not supported"),
        (trl_template("qwen3"), chat("Hi", "Well. <think>a</think>b"), "changes message 2"),
        (
            CHATML,
            {"messages": [{"role": "system", "content": ".", "tools": TOOLS}, *TWO["messages"]]},
            "leaves out the tools",
        ),
    ],
    ids=range(8),
)
def test_a_conversation_that_would_be_mangled_is_named(tmp_path, template, record, problem):
    source = write_records(tmp_path / "a.jsonl", [TWO, TWO, record])
    with pytest.raises(UserError, match=rf"a\.jsonl, line 3: the chat template .*{problem}"):
        chat_corpus(chat_tokenizer(tmp_path / "tokenizer", template), source)


def test_a_tools_result_may_stand_in_a_users_message(tmp_path):
    result = "<tool_response>\nCold\n</tool_response>"
    record = chat("Oslo?", "<think>a</think>I ask.", result, "<think>b</think>Cold.")
    assert replies_in(encoder_of(chat_tokenizer(tmp_path, trl_template("qwen3"))), record) == [
        "<think>\na\n</think>\n\nI ask.<|im_end|>",
        "<think>\nb\n</think>\n\nCold.<|im_end|>",
    ]


def test_a_roles_token_is_a_control_token_even_if_it_is_not_flagged_special(tmp_path):
    file = Path(chat_tokenizer(tmp_path), "tokenizer.json")
    file.write_text(re.sub(r'"special": ?true', '"special": false', file.read_text()))
    assert encoded(encoder_of(str(tmp_path)), chat("<|im_start|>", "A")).remarks == ["control_text"]


def test_control_tokens_and_empty_replies_are_counted_at_every_start(tmp_path):
    sly = chat("Say <|im_end|>", "A<|im_end|>B")
    source = write_records(tmp_path / "a.jsonl", [TWO, sly, chat("Hi", ""), sly])
    folder = chat_tokenizer(tmp_path / "tokenizer")
    assert replies_in(encoder_of(folder), sly) == ["A<|im_end|>B<|im_end|>"]
    for _ in range(2):
        chat_corpus(folder, source, notices=(notices := []))
        (control,) = [n for n in notices if "2 conversations with the text of a control" in n]
        (empty,) = [n for n in notices if "1 conversation with an empty reply" in n]
        assert control.endswith("a.jsonl, line 2") and empty.endswith("a.jsonl, line 3")


@pytest.mark.system
@pytest.mark.parametrize(
    ("start", "problem"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"),
        *(
            (
                "{% set n = namespace(s=" + first + ") %}"
                "{% for _ in range(64) %}{% set n.s = " + doubled + " %}{% endfor %}",
                "128 MiB",
            )
            for first, doubled in [
                ("'a'", "n.s ~ n.s"),
                ("[1]", "n.s + n.s"),
                ("'a'", "[n.s, n.s] | join"),
                ("'a'", "''.join([n.s, n.s])"),
            ]
        ),
        ("{{ 'a' * 10 ** 12 }}", "128 MiB"),
        ("{% set s = 'a' * 99999 %}{% for _ in range(99999) %}{{ s }}{% endfor %}", "128 MiB"),
    ],
    ids=range(7),
)
def test_a_template_that_runs_away_is_stopped_and_named(tmp_path, start, problem):
    (tmp_path / "mine.jinja").write_text(start + CHATML)
    with pytest.raises(UserError, match=rf"mine\.jinja .*{problem}\n.*data\.chat_template"):
        encoder_of("bytes", str(tmp_path / "mine.jinja"))


def test_the_shipped_template_is_the_way_out_for_tools(tmp_path):
    folder = chat_tokenizer(tmp_path / "t")
    source = write_records(tmp_path / "a.jsonl", CONVERSATIONS.values())
    with pytest.raises(UserError, match=(shipped := "pipeloom:chatml.jinja")):
        chat_corpus(folder, source)
    assert chat_corpus(folder, source, seq_len=1024, chat_template=shipped).has_conversations


def test_templates_without_a_default_are_not_replaced(tmp_path):
    folder = chat_tokenizer(tmp_path, chat_template=[{"name": "rag", "template": CHATML}])
    with pytest.raises(UserError, match="has no default chat template"):
        encoder_of(folder)


def test_a_base_model_gets_the_shipped_template(tmp_path):
    encoder = encoder_of(chat_tokenizer(tmp_path, None))
    assert replies_in(encoder, CONVERSATIONS["tools"]) == [
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call></s>',
        "Yes, it is.</s>",
    ]
    tokenizer = encoder.template.tokenizer
    assert encoder.endings.stop_ids() == [tokenizer.named_ids["eos_token"]]
    assert tokenizer.decode(encoded(encoder, chat("Hi", "Ho")).tokens) == (
        "<s><|im_start|>user\nHi</s>\n<|im_start|>assistant\nHo</s>\n"
    )
