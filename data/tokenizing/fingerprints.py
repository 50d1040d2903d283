"""Two ways to tell tokenizers apart: one that checkpoints store, and an exact one for the cache."""

import hashlib
import json
from typing import Any

# Shows how a tokenizer normalises and splits. Stored fingerprints depend on it: never edit it.
PROBE = (
    "The quick brown Fox doesn't JUMP; I'LL pay $1234567.89 (or 3,000)!\n\n"
    "  def snake_case(camelCase):\r\n\t\treturn x[0]+=1 ...  \n"
    "caf\xe9 cafe\u0301 \ufb01n \uff21\xa0\xdf\u0130 \u4f60\u597d\u4e16\u754c "
    "\u041f\u0440\u0438\u0432\u0435\u0442 \u0645\u0631\u062d\u0628\u0627 \U0001f642\u200b\x07 end "
)
_DECIDING = ("added_tokens", "normalizer", "pre_tokenizer", "model")


def fingerprint(
    vocabulary: dict[str, int], model: dict[str, Any], eod_id: int, probe_ids: list[int]
) -> str:
    """A hash that is the same however tokenizer.json is spelled, and in every release."""
    rules = model.get("merges", [])
    if model.get("type") == "Unigram":
        rules = [round(score, 4) for _, score in model["vocab"]]
    return _digest([sorted(vocabulary.items()), rules, eod_id, [probe_ids]])


def identity(definition: dict[str, Any], splits_special_tokens: bool, eod_id: int) -> str:
    """A hash of all that can change an id. `definition` is as the tokenizers library writes it."""
    return _digest([[definition[part] for part in _DECIDING], splits_special_tokens, eod_id])


def _digest(facts: list[Any]) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
