"""A checkpoint's whole weights, a block of rows at a time, with their adapters merged."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from checkpoint.manifest import Manifest
from checkpoint.shards import ShardReader
from conf.errors import UserError
from model.pieces import Piece
from model.tuning import adapter_names

_BLOCK_ELEMENTS = 1 << 23


class WholeTensors:
    def __init__(self, manifest: Manifest) -> None:
        self._reader, self._shapes = ShardReader(manifest), manifest.shapes
        self._tuning = manifest.state.architecture.tuning

    def whole(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.cat(list(self.blocks(name, dtype)))

    def blocks(self, name: str, dtype: torch.dtype) -> Iterator[Tensor]:
        rows, *rest = self._shapes[name]
        step = max(1, _BLOCK_ELEMENTS // math.prod(rest))
        factors = list(map(self.whole, adapter_names(name))) if name in self._tuning.adapted else []
        for start in range(0, rows, step):
            block = torch.empty(min(step, rows - start), *rest, dtype=torch.float32)
            self._reader.fill({"weight": [Piece(name, (start, *(0 for _ in rest)), block)]})
            if factors:
                a, b = factors
                block.addmm_(b[start : start + step], a, alpha=self._tuning.scale)
            yield _converted(name, block, dtype)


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
        "Export an earlier step's folder. `pipeloom inspect` checks one."
    )
