"""Fresh weights, seeded by name, so that every layout and split starts from the same model."""

import hashlib
import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch

from model.assembled import Model
from model.pieces import Piece

# A matrix is drawn in bands of about this many elements, so that a rank draws only its own.
_BAND = 1 << 18


def initialize(pieces: Iterable[Piece], architecture: Model, seed: int, std: float) -> None:
    # GPT-2's rule: the layers' outputs add up in the residual stream, so each starts smaller.
    stds = {"normal": std, "residual": std / math.sqrt(2 * max(architecture.num_layers, 1))}

    def fill(piece: Piece) -> None:
        spec = architecture.all_parameters[piece.name]
        if callable(spec.init):
            whole = spec.init(spec.shape, _generator(seed, piece.name, 0))
            piece.tensor.copy_(whole[_slices(*piece.box)])
        elif spec.init in stds:
            _draw(piece, spec.shape[1:], seed, stds[spec.init])
        elif spec.init == "fan_in":  # the variance that peft gives an adapter's A
            _draw(piece, spec.shape[1:], seed, (3 * math.prod(spec.shape[1:])) ** -0.5)
        else:
            piece.tensor.fill_(spec.init == "ones")

    # A generator uses one core and takes ten seconds per billion weights, so draw in threads.
    with ThreadPoolExecutor(torch.get_num_threads()) as cores:
        list(cores.map(fill, pieces))


def _draw(piece: Piece, row_shape: tuple[int, ...], seed: int, std: float) -> None:
    (top, *offsets), (rows, *shape) = piece.box
    height = math.ceil(_BAND / max(math.prod(row_shape), 256))
    for start in range(top - top % height, top + rows, height):
        band = torch.randn(height, *row_shape, generator=_generator(seed, piece.name, start))
        first, last = max(top, start), min(top + rows, start + height)
        wanted = band[_slices((first - start, *offsets), (last - first, *shape))]
        piece.tensor[first - top : last - top].copy_(wanted * std)


def _slices(offsets: tuple[int, ...], shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(at, at + length) for at, length in zip(offsets, shape, strict=True))


def _generator(seed: int, name: str, row: int) -> torch.Generator:
    digest = hashlib.sha256(f"{seed} {name} {row}".encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:8]))
