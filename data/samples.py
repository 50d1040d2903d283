"""What the data hands to the model."""

from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Element = TypeVar("Element", bound=np.generic)


@dataclass(frozen=True)
class Samples:
    """Rows of seq_len + 1 tokens: the inputs are [:, :-1] and the targets [:, 1:].

    `documents` numbers the documents within each row from 0. An end-of-document token belongs
    to the document that it ends. Padding has document -1 and token 0.
    """

    tokens: NDArray[np.int64]
    documents: NDArray[np.int32]
    scored: NDArray[np.bool_] | None = None  # the tokens whose prediction counts, if not all
    # Numbers for an objective, each as [rows, seq_len], in the places of the targets.
    fields: dict[str, NDArray[np.float32]] = field(default_factory=dict)

    def take(self, rows: slice | list[int]) -> "Samples":
        scored = None if self.scored is None else self.scored[rows]
        fields = {name: values[rows] for name, values in self.fields.items()}
        return Samples(self.tokens[rows], self.documents[rows], scored, fields)

    def share(self, rank: int, ranks: int) -> "Samples":
        """A dp rank's rows."""
        each = len(self.tokens) // ranks
        return self.take(slice(rank * each, (rank + 1) * each))

    def has_token_ahead(self, distance: int, mask_documents: bool) -> NDArray[np.bool_]:
        """[rows, seq_len]: whether a token follows at that distance, in its document if masked."""
        own, later = self.documents[:, :-1], ahead(self.documents, distance, fill=-1)
        return (later >= 0) & (later == own if mask_documents else own >= 0)

    @classmethod
    def padding(cls, rows: int, seq_len: int) -> "Samples":
        shape = (rows, seq_len + 1)
        return cls(np.zeros(shape, np.int64), np.full(shape, -1, np.int32))


def ahead(rows: NDArray[Element], distance: int, fill: int = 0) -> NDArray[Element]:
    """[rows, seq_len]: for each input's position, the value at that distance after it."""
    shifted = np.full_like(rows[:, :-1], fill)
    later = rows[:, distance:][:, : shifted.shape[1]]
    shifted[:, : later.shape[1]] = later
    return shifted
