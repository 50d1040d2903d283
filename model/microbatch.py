"""A step's samples as the blocks take them: on the device, shifted for each prediction depth."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model.architecture import Architecture
from model.parameters import share
from model.routing import Routing

NO_TARGET = -1


class Documents(NamedTuple):
    """The packed documents of a micro-batch whose samples are laid end to end."""

    lengths: list[int]
    edges: Tensor  # int32: 0, then where each ends
    positions: Tensor  # of each token within its document


@dataclass(frozen=True)
class Microbatch:
    samples: int
    seq_len: int
    tables: dict[Hashable, Tensor]  # keyed by spec, with one row per token
    own_tokens: range  # this cp rank's tokens, with the samples laid end to end
    # [depths, own tokens]. Depth 0 predicts the next token; depth k sees k ahead, predicts k + 1.
    tokens: Tensor
    targets: Tensor
    loss_weights: Tensor  # [depths]: the weight of one token's loss in the step's objective
    documents: Documents | None = None
    routing: Routing = field(default_factory=Routing)
    depth: int = 0  # the prediction depth of the block that receives this batch
    # For each depth, the indices of the tokens with a loss, if only some have one.
    scored: tuple[Tensor, ...] = ()

    def table(self, spec: Hashable) -> Tensor:
        """A row for each token, by its position in its sample or masked document."""
        table = self.tables[spec]
        return table if self.documents is None else table[self.documents.positions]


def depth_weights(architecture: Architecture, mtp_weight: float, device: torch.device) -> Tensor:
    """The objective is the next-token loss plus `mtp_weight` times the other depths' mean."""
    extra = architecture.mtp_layers
    return torch.tensor([1.0] + [mtp_weight / max(extra, 1)] * extra, device=device)


class Batcher:
    def __init__(
        self,
        architecture: Architecture,
        seq_len: int,
        micro_batch_size: int,
        mask_documents: bool,
        device: torch.device,
        dtype: torch.dtype,
        cp_rank: int = 0,
        cp: int = 1,
    ) -> None:
        self.depths = 1 + architecture.mtp_layers
        self.size, self.seq_len = micro_batch_size, seq_len
        self.mask_documents = mask_documents
        self.device, self.own_tokens = device, share(micro_batch_size * seq_len, cp_rank, cp)
        positions = torch.arange(seq_len).repeat(micro_batch_size)
        self.tables: dict[Hashable, Tensor] = {
            spec: spec.build(positions).to(device, dtype) for spec in architecture.specs.tables
        }

    def shift(
        self,
        tokens: NDArray[np.int64],
        documents: NDArray[np.int32],
        scored: NDArray[np.bool_] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Inputs and targets [depths, samples, seq_len] from [samples, seq_len + 1]."""
        reachable = self._reachable(documents)
        ahead: NDArray[np.int64] = np.full(reachable.shape, NO_TARGET)
        for distance, shifted in enumerate(ahead):
            later = tokens[:, distance:][:, : ahead.shape[2]]
            width = later.shape[1]
            np.copyto(shifted[:, :width], later, where=reachable[distance, :, :width])
        on_device = self._to_device(ahead)
        inputs, targets = on_device[:-1].clamp(min=0), on_device[1:]
        if scored is None:
            return inputs, targets
        return inputs, targets.where(self._to_device(self._counting(documents, scored)), NO_TARGET)

    def real(self, documents: NDArray[np.int32]) -> Tensor:
        """[depths, samples, seq_len]: whether each input is a token, rather than padding."""
        return self._to_device(self._reachable(documents)[:-1])

    def split(
        self,
        inputs: Tensor,
        targets: Tensor,
        documents: NDArray[np.int32],
        loss_weights: Tensor,
        routing: Routing | None = None,
        scored: NDArray[np.bool_] | None = None,
    ) -> list[Microbatch]:
        """Cut the samples into micro-batches. `routing.real` must cover all of the samples.

        A cp rank's tokens are sliced out last, so that shifts and masks see whole samples.
        """
        own = slice(self.own_tokens.start, self.own_tokens.stop)
        parts = [slice(start, start + self.size) for start in range(0, len(documents), self.size)]
        counting = () if scored is None else self._counting(documents, scored)
        return [
            Microbatch(
                self.size,
                self.seq_len,
                self.tables,
                self.own_tokens,
                inputs[:, part].flatten(1)[:, own],
                targets[:, part].flatten(1)[:, own],
                loss_weights,
                self._documents(documents[part, :-1]) if self.mask_documents else None,
                routing.of_samples(part, own) if routing else Routing(),
                scored=tuple(
                    self._to_device(np.flatnonzero(x[part].ravel()[own])) for x in counting
                ),
            )
            for part in parts
        ]

    def without_tokens(self, count: int) -> list[Microbatch]:
        """Micro-batches without tokens, for a rank that reads no samples."""
        nothing = torch.empty(0, device=self.device)
        shape = self.size, self.seq_len, self.tables, self.own_tokens
        return [Microbatch(*shape, nothing, nothing, nothing)] * count

    def _counting(
        self, documents: NDArray[np.int32], scored: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """[depths, samples, seq_len]: whether the target there carries a loss."""
        padded, length = np.pad(scored, ((0, 0), (0, self.depths))), scored.shape[1] - 1
        ahead = np.stack([padded[:, depth + 1 :][:, :length] for depth in range(self.depths)])
        return np.logical_and(ahead, self._reachable(documents)[1:])

    def _reachable(self, documents: NDArray[np.int32]) -> NDArray[np.bool_]:
        """For each distance up to the last depth's target: is there a token that far ahead?"""
        if not self.mask_documents:
            documents = np.minimum(documents, 0)  # merge all documents, but not the padding
        reachable = np.zeros((self.depths + 1, len(documents), documents.shape[1] - 1), bool)
        for distance, own in enumerate(reachable):
            later = documents[:, distance:][:, : own.shape[1]]
            width = later.shape[1]
            own[:, :width] = (later == documents[:, :width]) & (later >= 0)
        return reachable

    def _documents(self, numbers: NDArray[np.int32]) -> Documents:
        starts = np.ones(numbers.shape, dtype=bool)
        starts[:, 1:] = numbers[:, 1:] != numbers[:, :-1]
        edges = np.append(np.flatnonzero(starts), numbers.size)
        lengths = np.diff(edges)
        positions = np.arange(numbers.size) - np.repeat(edges[:-1], lengths)
        return Documents(
            lengths.tolist(), self._to_device(edges.astype(np.int32)), self._to_device(positions)
        )

    def _to_device(self, array: NDArray[np.generic]) -> Tensor:
        tensor = torch.from_numpy(array)
        if self.device.type not in ("cpu", "meta"):  # from pageable memory, the host would wait
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=True)
