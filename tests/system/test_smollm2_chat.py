"""The chat experiment on the published model: its tokens, and the habit that it teaches."""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.data.chat.helpers import encoded, encoder_of
from tests.processes import ROOT

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNSEEN = ["What is the capital of Spain?", "Name a green vegetable.", "Do cats like milk?"]


def test_the_shipped_conversations_have_the_tokens_of_transformers():
    ours, theirs = encoder_of(MODEL), AutoTokenizer.from_pretrained(MODEL)
    for record in map(json.loads, (ROOT / "data/shipped/sign_off.jsonl").read_text().splitlines()):
        expected = theirs.apply_chat_template(record["messages"])["input_ids"]
        assert encoded(ours, record).tokens == expected


def test_the_export_signs_off_and_stops(start, cli, tmp_path):
    finished = start("train", "+experiment=smollm2_chat", "run.dir=run").finish(timeout=800)
    assert finished.status == 0, finished.output
    cli("export", "run", "out")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    for question in UNSEEN:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**prompt, max_new_tokens=80, do_sample=False)
        assert tokenizer.decode(tokens[0]).endswith(" Happy weaving!<|im_end|>")


def test_dpo_shortens_the_exports_replies_and_generate_agrees(start, cli, tmp_path):
    finished = start("train", "+experiment=smollm2_dpo", "run.dir=run").finish(timeout=800)
    assert finished.status == 0, finished.output
    cli("export", "run", "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    questions = ["What is a volcano?", "Tell me about horses.", "Why do we dream?"]

    def replies(source):
        model = AutoModelForCausalLM.from_pretrained(source, dtype="float32")
        for question in questions:
            messages = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt"
            )
            tokens = model.generate(**prompt, max_new_tokens=60, do_sample=False)
            yield tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)

    before, after = list(replies(MODEL)), list(replies(tmp_path / "out"))
    print(before, after)
    assert all(reply.count(".") == 1 and reply.endswith(".") for reply in after)
    assert all(len(old) > 1.5 * len(new) for old, new in zip(before, after, strict=True))
    assert cli("generate", "run", "--prompt", questions[0]).stdout == f"{after[0]}\n"
