"""The class that a tokenizer names for transformers.

The generic class takes tokenizer.json as it is. Since version 5, a model's own class keeps the
vocabulary, but normalises and splits by its own rules.
"""

from typing import Any

from data.tokenizing.fingerprints import PROBE

GENERIC = "PreTrainedTokenizerFast"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def class_agrees(settings: dict[str, Any], backend: Any) -> bool:
    """Whether the settings' class is known to split text into the same words as `backend`."""
    name = str(settings.get("tokenizer_class") or GENERIC).removesuffix("Fast")
    if name in ("PreTrainedTokenizer", "TokenizersBackend"):
        return True
    theirs = _rules(settings.get("add_prefix_space")).get(name)
    return theirs is not None and all(
        _words(text, *theirs) == _words(text, backend.normalizer, backend.pre_tokenizer)
        for text in (PROBE, " a  1")
    )


def _rules(prefix_space: bool | None) -> dict[str, tuple[Any, Any]]:
    from tokenizers import Regex, normalizers
    from tokenizers import pre_tokenizers as splitters

    qwen = [
        splitters.Split(Regex(_QWEN_WORDS), "isolated"),
        splitters.ByteLevel(add_prefix_space=bool(prefix_space), use_regex=False),
    ]
    scheme = "never" if prefix_space is False else "first"
    return {
        "GPT2Tokenizer": (None, splitters.ByteLevel(add_prefix_space=bool(prefix_space))),
        "LlamaTokenizer": (None, splitters.Metaspace(prepend_scheme=scheme, split=False)),
        "Qwen2Tokenizer": (normalizers.NFC(), splitters.Sequence(qwen)),
        "GemmaTokenizer": (normalizers.Replace(" ", "▁"), None),
    }


def _words(text: str, normalizer: Any, splitter: Any) -> list[str]:
    text = normalizer.normalize_str(text) if normalizer else text
    return [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
