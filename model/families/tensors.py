"""Where a parameter lies in a published model's tensors. Import and export both follow this."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Self

from model.architecture import Architecture
from model.parameters import EMBEDDING, HEAD, Box

Index = tuple[int | slice, ...]
Shapes = dict[str, tuple[int, ...]]

MTP = "mtp."  # begins our names for the `m` blocks, and Qwen's too
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_MTP_PARTS = {
    "embedding_norm": "enorm.",
    "hidden_norm": "hnorm.",
    "proj": "eh_proj.",
    "output_norm": "shared_head.norm.",
    "layer": "",
}


class TensorSlice(NamedTuple):
    """A parameter's place in a published tensor. By default it is all of that tensor."""

    tensor: str
    shape: tuple[int, ...]  # of the whole tensor, as it is published
    in_stack: tuple[int, ...] = ()  # its leading indices, such as an expert's number
    rows: Sequence[int] | None = None  # where its rows are, if it has only some or reorders
    transposed: bool = False  # the file has [inputs, outputs], so `rows` are columns there

    def locate(self, box: Box) -> tuple[Index, list[int] | None]:
        """The region of the tensor that covers a part of the parameter.

        If the region's rows are not just the part's, it also returns which to take, in order.
        """
        spans = [slice(start, start + length) for start, length in zip(*box, strict=True)]
        keep = None
        if self.rows is not None:
            rows = self.rows[spans[0]]
            first, last = min(rows), max(rows)
            spans[0] = slice(first, last + 1)
            if list(rows) != list(range(first, last + 1)):
                keep = [row - first for row in rows]
        return (*self.in_stack, *(reversed(spans) if self.transposed else spans)), keep


TensorMap = dict[str, TensorSlice]  # by the names of our parameters


class Naming(NamedTuple):
    """How a folder spells the text model's tensors. A multimodal model moves them aside."""

    prefix: str = "model."
    layers: str = "layers"

    @classmethod
    def found_in(cls, stored: Collection[str]) -> Self:
        for prefix in ("model.language_model.", "language_model.model."):
            if f"{prefix}norm.weight" in stored:
                # transformers saves Kimi K2.5's layers under the word of its vision tower.
                has_blocks = f"{prefix}blocks.0.input_layernorm.weight" in stored
                return cls(prefix, "blocks" if has_blocks else "layers")
        return cls()

    def spell(self, name: str) -> str:
        """From a tensor's name in a text model's own folder."""
        return _renamed(name, self._beginnings) or name

    def plain(self, stored: str) -> str | None:
        """The reverse. It is None for a tensor that is not the text model's."""
        return _renamed(stored, {theirs: ours for ours, theirs in self._beginnings.items()})

    @property
    def _beginnings(self) -> dict[str, str]:
        is_outermost = self.prefix.startswith("language_model.")
        return {
            "model.layers.": f"{self.prefix}{self.layers}.",
            "model.": self.prefix,
            "lm_head.": "language_model.lm_head." if is_outermost else "lm_head.",
            MTP: MTP,
            "score.": "score.",
        }


def _renamed(name: str, beginnings: dict[str, str]) -> str | None:
    found = (new + name[len(old) :] for old, new in beginnings.items() if name.startswith(old))
    return next(found, None)


def with_fused_experts(
    tensors: TensorMap, experts: int, is_wanted: Callable[[str], bool]
) -> TensorMap:
    """Map experts to the stacks of transformers 5, where a stack of that name `is_wanted`.

    `gate_up_proj` is [experts, 2 · width, hidden], gate first. `down_proj` stacks the others.
    """
    fused = {}
    for name, apart in tensors.items():
        if not (match := _EXPERT.fullmatch(apart.tensor)):
            continue
        module, expert, kind = match[1], int(match[2]), match[3]
        rows, columns = apart.shape
        if kind == "down":
            part = TensorSlice(f"{module}.down_proj", (experts, rows, columns), (expert,))
        else:
            half = range(rows) if kind == "gate" else range(rows, 2 * rows)
            shape = experts, 2 * rows, columns
            part = TensorSlice(f"{module}.gate_up_proj", shape, (expert,), half)
        if is_wanted(part.tensor):
            fused[name] = part
    return tensors | fused


def mtp_as_decoder_layer(name: str, num_layers: int) -> str:
    """DeepSeek's and GLM's files hold multi-token layers as decoder layers after the last."""
    _, depth, part, rest = name.split(".", 3)
    return f"layers.{num_layers + int(depth)}.{_MTP_PARTS[part]}{rest}"


def mtp_copies(model: Architecture) -> dict[str, str]:
    """The tensors in which each such layer repeats the embedding and the head, and our names."""
    head = EMBEDDING if model.tie_embeddings else HEAD
    return {
        f"model.layers.{model.num_layers + depth}.{copy}.weight": original
        for depth in range(model.mtp_layers)
        for copy, original in (("embed_tokens", EMBEDDING), ("shared_head.head", head))
    }
