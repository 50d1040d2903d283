"""The walk-through of docs/finetuning.md, with the small model that it names for a CPU."""

import json
import math
import subprocess

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.processes import ROOT
from tests.test_docs import blocks, pipeloom_commands

pytestmark = [pytest.mark.system, pytest.mark.timeout(1200)]

PAGE = ROOT / "docs/finetuning.md"


def test_conversations_and_pairs_become_a_model_that_transformers_loads(start, tmp_path):
    subprocess.run(["sh", "-c", blocks(PAGE, "sh")[0]], cwd=tmp_path, check=True)
    outputs = {}
    for command in pipeloom_commands(PAGE):
        small = [w.replace("Qwen/Qwen3-8B", "HuggingFaceTB/SmolLM2-135M-Instruct") for w in command]
        small += ["--max-tokens", "4"] * (command[0] == "generate")
        finished = start(*small).finish(timeout=600)
        assert finished.status == 0, finished.output
        outputs[command[0]] = finished.stdout

    assert "⟦It is 4.<|im_end|>⟧" in outputs["preview"] or "⟦Hello!" in outputs["preview"]
    first = json.loads((tmp_path / "outputs/dpo/metrics.jsonl").read_text().splitlines()[0])
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-3)  # the reference is the tuned model
    assert AutoTokenizer.from_pretrained(tmp_path / "my-model").chat_template
    assert (
        AutoModelForCausalLM.from_pretrained(tmp_path / "my-model").config.num_hidden_layers == 30
    )
