"""A model's weights as an export has them: whole, with LoRA merged, and in its dtype."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from checkpoint.shards import Tensors
from model.assembled import Model
from model.families.family import Family
from model.families.tensors import Naming, TensorMap, TensorSlice
from model.ops import nf4
from model.pieces import Piece, empty_row_blocks
from model.tuning import packed_name, token_delta_name
from support.errors import UserError


class MergedWeights:
    """Reads a block of rows at a time."""

    def __init__(self, model: Model, fill: Callable[[Tensors], None]) -> None:
        self._fill, self._tuning = fill, model.tuning
        self._shapes = {name: spec.shape for name, spec in model.all_parameters.items()}
        # Of the weights read so far: how many LoRA changed, and how many of them were rounded back.
        self.changed = self.rounded_back = 0

    def published(self, parts: TensorMap, dtype: torch.dtype) -> Iterator[Tensor]:
        """The elements of a published tensor, in order. `parts` are the parameters in it."""
        in_order = sorted(parts.items(), key=lambda item: item[1].in_stack)
        for stack, group in groupby(in_order, key=lambda item: item[1].in_stack):
            members = dict(group)
            name, first = next(iter(members.items()))
            if first.rows is None and not first.transposed:  # as it is, so it can be streamed
                yield from self.blocks(name, dtype)
                continue
            matrix = torch.zeros(first.shape[len(stack) :], dtype=dtype)
            by_rows = matrix.T if first.transposed else matrix
            for name, part in members.items():
                by_rows[list(part.rows or range(len(by_rows)))] = self.whole(name, dtype)
            yield matrix

    def whole(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.cat(list(self.blocks(name, dtype)))

    def rows(self, name: str, numbers: Sequence[int]) -> Tensor:
        """`numbers` are in ascending order."""
        wanted, found = torch.tensor(numbers), []
        for block in self.blocks(name, torch.float32):
            found.append(block[wanted[(wanted >= 0) & (wanted < len(block))]])
            wanted -= len(block)
        return torch.cat(found)

    def blocks(self, name: str, dtype: torch.dtype) -> Iterator[Tensor]:
        tuning = self._tuning
        factors = list(map(self.whole, tuning.factors(name))) if name in tuning.adapted else []
        delta = self.whole(token_delta_name(name)) if name in tuning.with_tokens else None
        for piece in empty_row_blocks(name, self._shapes[name]):
            self._read(piece)
            base = block = piece.tensor
            start, stop = piece.offsets[0], piece.offsets[0] + len(base)
            if factors:
                a, b = factors
                block = base.addmm(b[start:stop], a, alpha=tuning.scale)
            if delta is not None:
                tokens = torch.tensor(tuning.tokens)
                inside = (start <= tokens) & (tokens < stop)
                block = base.index_add(0, tokens[inside] - start, delta[inside])
            converted = _converted(name, block, dtype)
            if block is not base and dtype != torch.float32:
                changed = block != base
                self.changed += int(changed.sum())
                self.rounded_back += int((changed & (converted == base.to(dtype))).sum())
            yield converted

    def _read(self, piece: Piece) -> None:
        """Whole rows. Those of a quantized matrix get the values that training saw."""
        if piece.name not in self._tuning.quantized:
            self._fill({"weight": [piece]})
            return
        name = packed_name(piece.name)
        words = torch.empty(len(piece.tensor), self._shapes[name][1], dtype=torch.int32)
        self._fill({"weight": [Piece(name, piece.offsets, words)]})
        piece.tensor.copy_(nf4.dequantize(words, nf4.pair_table(words.device), torch.float32))


def published_parts(model: Model, family: Family, naming: Naming) -> dict[str, TensorMap]:
    """The parameters in each published tensor."""
    parts: dict[str, TensorMap] = defaultdict(dict)
    for name, part in model.map_tensors(family=family, naming=naming).items():
        parts[part.tensor][name] = part
    for copy, name in family.tensor_copies(model).items():
        tensor = naming.spell(copy)
        parts[tensor][name] = TensorSlice(tensor, model.all_parameters[name].shape)
    return parts


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _converted(name: str, block: Tensor, dtype: torch.dtype) -> Tensor:
    converted = block.to(dtype)
    if converted.isfinite().all():
        return converted
    if block.isfinite().all():
        wider = "bfloat16" if dtype == torch.float16 else "float32"
        raise UserError(
            f"{name} has values too large for {dtype_name(dtype)}\nUse --dtype {wider}."
        )
    raise UserError(
        f"{name} is not finite, so the run had diverged by this step\n"
        "Export an earlier one with --step. `pipeloom inspect` checks a step."
    )
