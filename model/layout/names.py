"""Turn the names in a list of stages into one token for each block and each `|`."""

import re
from typing import NamedTuple

from model.layout.lists import ListedStage
from model.layout.strings import whole_number
from model.layout.text import LayoutText, Token

_ALIASES = {"tok_embeddings": "embedding", "embed_tokens": "embedding", "output": "lm_head"}
# In the model's order. `L` is the norm and the head together, so the norm adds no block.
_LETTERS = {"embedding": "E", "layers": "t", "mtp": "m", "norm": "", "lm_head": "L"}
_ORDER = list(_LETTERS)


class _Module(NamedTuple):
    kind: str
    number: int = 0

    def __str__(self) -> str:
        return f"{self.kind}.{self.number}" if self.kind in ("layers", "mtp") else self.kind


def read_names(
    stages: list[ListedStage], source: LayoutText, num_layers: int | None, mtp_layers: int | None
) -> list[Token]:
    found: dict[_Module, Token] = {}
    counts = dict.fromkeys(_LETTERS, 0)
    tokens = []
    for stage in stages:
        tokens.append(stage.opening._replace(text="|"))
        for name in stage.names:
            for module in _modules(name, counts, source):
                if module in found:
                    raise source.error(
                        f"lists {source.quote(name)} twice", name, "List each module once."
                    )
                found[module] = name
                counts[module.kind] += 1
                if letter := _LETTERS[module.kind]:
                    tokens.append(name._replace(text=letter))
            source.check_size(counts["layers"] + counts["mtp"] + 2, len(stages), name)
    _check_complete(found, source, {"layers": num_layers, "mtp": mtp_layers}, stages[-1].opening)
    _check_order(found, source)
    norm = found[_Module("norm")]
    if norm not in stages[-1].names:
        raise source.error(
            f"has {source.quote(norm)} before the last stage",
            norm,
            "The norm, the head and the loss run together: put them on the last stage.",
        )
    return tokens[1:]


def _modules(name: Token, counts: dict[str, int], source: LayoutText) -> list[_Module]:
    """What a name stands for. Megatron's `decoder` and `mtp` mean the next of their kind."""
    word = _ALIASES.get(name.text.lower(), name.text.lower())
    if word in ("embedding", "norm", "lm_head"):
        return [_Module(word)]
    if word in ("decoder", "mtp"):
        kind = "layers" if word == "decoder" else "mtp"
        return [_Module(kind, counts[kind])]
    if word == "loss":
        return [_Module("norm"), _Module("lm_head")]
    if numbered := re.fullmatch(r"(layers|mtp)\.(\d+)", word):
        return [_Module(numbered[1], whole_number(numbered[2]))]
    if "*" in word or "?" in word:
        raise source.error(
            f"has a wildcard, {source.quote(name)}",
            name,
            "Name each module (layers.0, layers.1), or repeat blocks in a string: 'Et*4|t*4L'.",
        )
    raise source.error(
        f"has an unknown name, {source.quote(name)}",
        name,
        "Use embedding, layers.N, mtp.N, norm and lm_head; or embedding, decoder, mtp and loss.",
    )


def _position(module: _Module) -> tuple[int, int]:
    return _ORDER.index(module.kind), module.number


def _check_complete(
    found: dict[_Module, Token], source: LayoutText, depths: dict[str, int | None], end: Token
) -> None:
    """Refuse a missing module. The error points at the module that should follow it."""
    for kind in _ORDER:
        highest = max((module.number for module in found if module.kind == kind), default=-1)
        depth = depths.get(kind, 1)
        wanted = (_Module(kind, n) for n in range(highest + 1 if depth is None else depth))
        if missing := next((module for module in wanted if module not in found), None):
            later = [module for module in found if _position(module) > _position(missing)]
            why = f", one of the model's {depth}" if depths.get(kind) else ""
            head = ", or 'loss' for the norm and the head" if kind in _ORDER[-2:] else ""
            raise source.error(
                f"lacks '{missing}'{why}",
                found[min(later, key=_position)] if later else end,
                f"Add '{missing}'{head}.",
            )


def _check_order(found: dict[_Module, Token], source: LayoutText) -> None:
    for module, expected in zip(found, sorted(found, key=_position), strict=True):
        if module != expected:
            raise source.error(
                f"has {source.quote(found[module])} out of order, before"
                f" {source.quote(found[expected])}",
                found[module],
                "Keep the model's order: embedding, layers.0 and up, mtp.0 and up, norm, lm_head.",
            )
