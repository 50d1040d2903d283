"""Tokens against transformers' apply_chat_template, and masks against TRL's tagged templates."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

from data.chat import masks
from data.chat.records import as_conversation
from data.chat.template import TODAY
from tests.data.chat.helpers import (
    CHATML,
    CONVERSATIONS,
    chat,
    chat_tokenizer,
    encoded,
    encoder_of,
    replies_in,
    trl_template,
)
from tests.marks import slow

PLAIN = ["one turn", "two turns", "system"]
TOOLS, ALL = [*PLAIN, "tools"], [*PLAIN, "tools", "reasoning"]
# What each stock template can write, and TRL's writes alike.
FAMILIES = {
    "smollm2": PLAIN, "llama3_1": TOOLS, "gemma3": PLAIN, "gptoss": ALL, "glm4moe": ALL,
    "mistral": PLAIN, "qwen2_5": TOOLS, "cohere2": PLAIN,
    "cohere": PLAIN, "deepseek_r1_distill": PLAIN, "deepseekv3": PLAIN, "gemma": PLAIN[:2],
    "gemma4": TOOLS, "glm4_7": ALL, "glm5_3": ALL, "inkling": ALL, "lfm2": PLAIN, "llama3": PLAIN,
    "llama3_2": TOOLS, "mistral_medium_3_5": ALL, "muse_glimmer": ALL, "olmo3_think": PLAIN,
    "phi4": PLAIN, "qwen2": PLAIN, "qwen3": ["one turn", "system"],
    "qwen3_coder": TOOLS, "qwen3_instruct_2507": TOOLS, "qwen3_5_nothink": ["one turn", "system"],
}  # fmt: skip
QUICK = list(FAMILIES)[:8]


@pytest.fixture(autouse=True)
def same_date(monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: TODAY))


def theirs(tokenizer, record, template=None):
    tagged = bool(template)
    return tokenizer.apply_chat_template(
        record["messages"],
        tools=record.get("tools"),
        chat_template=template,
        return_assistant_tokens_mask=tagged,
    )


@pytest.mark.parametrize("family", [slow(name, unless=name in QUICK) for name in FAMILIES])
def test_a_stock_template_gives_the_tokens_of_transformers_and_the_mask_of_trl(family, tmp_path):
    stock, tagged = trl_template(family), trl_template(f"{family}_training")
    assert not re.search(r"\{%-?\s*generation", stock)
    folder = chat_tokenizer(tmp_path, stock, tagged)
    encoder, tokenizer = encoder_of(folder), PreTrainedTokenizerFast.from_pretrained(folder)
    for name in FAMILIES[family]:
        record = CONVERSATIONS[name]
        ours, expected = encoded(encoder, record), theirs(tokenizer, record, tagged)
        assert ours.tokens == expected["input_ids"], name
        # GLM's stock templates lack the token that ends the last reply.
        added = [tokenizer.vocab["<|user|>"]] if family.startswith("glm") else []
        assert ours.tokens == theirs(tokenizer, record)["input_ids"] + added, name
        # TRL also trains the line break after an end token, which no model gets to write.
        mask = np.array(expected["assistant_masks"], bool)
        for last in np.flatnonzero(np.diff(mask, append=False) & mask):
            mask[last] = tokenizer.decode(ours.tokens[last]) != "\n"
        assert ours.trained.tolist() == mask.tolist(), name


@pytest.mark.parametrize("family", ["qwen3", slow("nemotron_3_nano"), slow("deepseekv4_1_flash")])
def test_the_tags_of_a_template_are_followed(family, tmp_path):
    tagged = trl_template(f"{family}_training")
    folder = chat_tokenizer(tmp_path, tagged)
    encoder, tokenizer = encoder_of(folder), PreTrainedTokenizerFast.from_pretrained(folder)
    for name, record in CONVERSATIONS.items():
        ours, expected = encoded(encoder, record), theirs(tokenizer, record, tagged)
        assert ours.tokens == expected["input_ids"], name
        assert ours.trained.tolist() == list(map(bool, expected["assistant_masks"])), name


def long_conversation(turns, tools):
    """With tools, a chain of calls follows the last question, as in an agent's trace."""
    messages = chat(*[f"Text {n}" for n in range(2 * turns)])["messages"]
    messages[5]["weight"] = 0
    if not tools:
        return {"messages": messages}
    asked, call, result, said = CONVERSATIONS["tools"]["messages"]
    chain = [asked, *[call, result] * turns, said]
    return CONVERSATIONS["tools"] | {"messages": [*messages[:8], *chain]}


@pytest.mark.system
@pytest.mark.parametrize(
    "name",
    [f"{family}{tagged}" for family in FAMILIES for tagged in ("", "_training")],
)
def test_windows_give_the_mask_of_the_whole_conversation(name, tmp_path, monkeypatch):
    encoder = encoder_of(chat_tokenizer(tmp_path, trl_template(name)))
    for tools in {False, "tools" in FAMILIES[name.removesuffix("_training")] or name == "qwen3"}:
        record = long_conversation(9, tools)
        whole = encoded(encoder, record)
        with monkeypatch.context() as patch:
            patch.setattr(masks, "_WINDOW_TURNS", 2)
            assert masks._mask_in_windows(
                encoder.template, encoder.endings, as_conversation(record)
            )
            windowed = encoded(encoder, record)
        assert (windowed.tokens, windowed.trained.tolist()) == (
            whole.tokens,
            whole.trained.tolist(),
        )


def test_a_template_that_numbers_its_turns_is_rendered_whole(tmp_path):
    encoder = encoder_of(chat_tokenizer(tmp_path, CHATML.replace("\n{%", "{{ loop.index }}{%", 1)))
    record = chat(*["Hi", "Ho"] * 26)
    assert replies_in(encoder, record) == ["Ho<|im_end|>"] * 26
    assert encoder.template.tokenizer.decode(encoded(encoder, record).tokens).endswith("52")


@pytest.mark.parametrize("alternates", [True, slow(False)])
def test_the_work_grows_linearly_with_the_messages(tmp_path, monkeypatch, alternates):
    encoder, rendered = encoder_of(chat_tokenizer(tmp_path)), []
    render = encoder.template.render

    def counting(messages, *rest):
        rendered[-1] += len(messages)
        return render(messages, *rest)

    monkeypatch.setattr(encoder.template, "render", counting)
    for turns in (40, 160) if alternates else (110, 440):
        rendered.append(0)
        messages = chat(*["Hi", "Ho"] * turns)["messages"]
        messages = messages if alternates else messages[::2] + messages[1::2]
        assert replies_in(encoder, {"messages": messages}) == ["Ho<|im_end|>"] * turns
    assert rendered[1] < 5 * rendered[0]
