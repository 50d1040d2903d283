"""A step's samples as the blocks take them: on the device, shifted for each prediction depth."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from data.samples import Samples, ahead
from model.architecture import Architecture
from model.objectives.objective import Objective
from model.parameters import share
from model.routing import Routing

NO_TARGET = -1


class PositionTable(Protocol):
    """The spec of values for each position, such as RoPE's."""

    def build(self, positions: Tensor) -> Tensor: ...


class Documents(NamedTuple):
    """The packed documents of a micro-batch whose samples are laid end to end."""

    lengths: list[int]
    edges: Tensor  # int32: 0, then where each ends
    positions: Tensor  # of each token within its document

    @classmethod
    def of(cls, lengths: list[int], to_device: Callable[[NDArray[np.generic]], Tensor]) -> Self:
        edges = np.cumsum([0, *lengths], dtype=np.int32)
        positions = np.arange(edges[-1]) - np.repeat(edges[:-1], lengths)
        return cls(lengths, to_device(edges), to_device(positions))


class Numbering(NamedTuple):
    """The documents of all of a micro-batch's samples, without padding."""

    of_tokens: Tensor  # padding has the number after the last
    documents: int


class Lesson(NamedTuple):
    hidden: Tensor  # the teacher's last hidden state
    logits: Callable[[Tensor], Tensor]


class Loss(NamedTuple):
    """An objective, applied to certain samples."""

    objective: Objective
    counted: NDArray[np.bool_]  # [depths, samples, seq_len], in this dp rank's samples
    counts: Callable[[], Tensor]  # its terms' counts over all dp ranks; it may block


class RealTokens(NamedTuple):
    """True for each token that is not padding."""

    on_host: NDArray[np.bool_]
    on_device: Tensor


@dataclass(frozen=True)
class Microbatch:
    samples: int
    seq_len: int
    tables: dict[Hashable, Tensor]  # keyed by spec, with one row per token
    own_tokens: range  # this cp rank's tokens, with the samples laid end to end
    # [depths, own tokens]. Depth 0 predicts the next token; depth k sees k ahead, predicts k + 1.
    tokens: Tensor
    targets: Tensor
    loss: Loss | None = None  # None on a rank that reads no samples
    documents: Documents | None = None
    routing: Routing = field(default_factory=Routing)
    depth: int = 0  # the prediction depth of the block that receives this batch
    # For each depth, the indices of the tokens with a loss, if only some have one.
    scored: tuple[Tensor, ...] = ()
    real_tokens: RealTokens | None = None  # among own tokens, if experts have padding to skip

    fields: dict[str, Tensor] = field(default_factory=dict)  # of the samples, for own tokens
    numbering: Numbering | None = None  # if the objective reads pairs
    reports: list[Tensor] = field(default_factory=list)  # what the objective leaves
    # The head of a teacher leaves one, and that of a student takes it.
    lessons: list[Lesson] = field(default_factory=list)

    def table(self, spec: Hashable) -> Tensor:
        """A row for each token, by its position in its sample or masked document."""
        table = self.tables[spec]
        return table if self.documents is None else table[self.documents.positions]


def with_lessons(batches: list[Microbatch], taught: list[Microbatch]) -> list[Microbatch]:
    return [replace(own, lessons=its.lessons) for own, its in zip(batches, taught, strict=True)]


class Batcher:
    def __init__(
        self,
        architecture: Architecture,
        tables: Iterable[PositionTable],
        seq_len: int,
        micro_batch_size: int,
        mask_documents: bool,
        device: torch.device,
        dtype: torch.dtype,
        cp_rank: int = 0,
        cp: int = 1,
    ) -> None:
        self.depths = range(1 + architecture.mtp_layers)
        self.size, self.seq_len = micro_batch_size, seq_len
        self.mask_documents = mask_documents
        self._has_experts = architecture.moe.experts > 0
        self.device, self._cp = device, (cp_rank, cp)
        positions = torch.arange(seq_len).repeat(micro_batch_size)
        self.tables: dict[Hashable, Tensor] = {
            spec: spec.build(positions).to(device, dtype) for spec in tables
        }

    def counted(self, samples: Samples, objective: Objective) -> NDArray[np.bool_]:
        """[depths, samples, seq_len]: whether each target carries a loss."""
        return np.stack([objective.counted(samples, k, self.mask_documents) for k in self.depths])

    def real(self, samples: Samples) -> NDArray[np.bool_]:
        """[depths, samples, seq_len]: whether each input is a token, rather than padding."""
        return np.stack([samples.has_token_ahead(k, self.mask_documents) for k in self.depths])

    def split(
        self, samples: Samples, loss: Loss, routing: Routing | None = None
    ) -> list[Microbatch]:
        """Cut the samples into micro-batches. `routing.real` must cover all of the samples.

        A cp rank's tokens are sliced out last, so that shifts and masks see whole samples. With
        masked documents, the samples may be shorter than `seq_len`.
        """
        shifted = np.stack([ahead(samples.tokens, k) for k in range(len(self.depths) + 1)])
        inputs = self.to_device(np.where(self.real(samples), shifted[:-1], 0))
        targets = self.to_device(np.where(loss.counted, shifted[1:], NO_TARGET))
        seq_len, documents = inputs.shape[2], samples.documents
        own_tokens = share(self.size * seq_len, *self._cp)
        own = slice(own_tokens.start, own_tokens.stop)
        fields = {name: self.to_device(values) for name, values in samples.fields.items()}
        parts = [slice(start, start + self.size) for start in range(0, len(documents), self.size)]
        sparse = () if samples.scored is None else loss.counted
        return [
            Microbatch(
                self.size,
                seq_len,
                self.tables,
                own_tokens,
                inputs[:, part].flatten(1)[:, own],
                targets[:, part].flatten(1)[:, own],
                loss,
                self._documents(documents[part, :-1]) if self.mask_documents else None,
                routing.of_samples(part, own) if routing else Routing(),
                scored=tuple(self.to_device(np.flatnonzero(x[part].ravel()[own])) for x in sparse),
                real_tokens=self._real_tokens(documents[part, :-1].ravel()[own]),
                fields={name: values[part].flatten()[own] for name, values in fields.items()},
                numbering=self._numbering(documents[part], own)
                if loss.objective.reads_pairs
                else None,
            )
            for part in parts
        ]

    def without_tokens(self, count: int) -> list[Microbatch]:
        """Micro-batches without tokens, for a rank that reads no samples."""
        nothing = torch.empty(0, device=self.device)
        shape = self.size, self.seq_len, self.tables, share(self.size * self.seq_len, *self._cp)
        return [Microbatch(*shape, nothing, nothing)] * count

    def to_device(self, array: NDArray[np.generic]) -> Tensor:
        tensor = torch.from_numpy(array)
        if self.device.type not in ("cpu", "meta"):  # from pageable memory, the host would wait
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=True)

    def _numbering(self, documents: NDArray[np.int32], own: slice) -> Numbering:
        counts = documents.max(1, keepdims=True).astype(np.int64) + 1
        numbers = np.where(documents < 0, counts.sum(), documents + counts.cumsum(0) - counts)
        return Numbering(self.to_device(numbers[:, :-1].ravel()[own]), int(counts.sum()))

    def _real_tokens(self, documents: NDArray[np.int32]) -> RealTokens | None:
        real = documents >= 0
        if real.all() or not self._has_experts:
            return None
        return RealTokens(real, self.to_device(real))

    def _documents(self, numbers: NDArray[np.int32]) -> Documents:
        starts = np.ones(numbers.shape, dtype=bool)
        starts[:, 1:] = numbers[:, 1:] != numbers[:, :-1]
        lengths = np.diff(np.flatnonzero(starts), append=numbers.size)
        return Documents.of(lengths.tolist(), self.to_device)
