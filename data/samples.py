"""What the data hands to the model."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Samples:
    """Rows of seq_len + 1 tokens: the inputs are [:, :-1] and the targets [:, 1:].

    `documents` numbers the documents within each row from 0. An end-of-document token belongs
    to the document that it ends. Padding has document -1 and token 0.
    """

    tokens: NDArray[np.int64]
    documents: NDArray[np.int32]
    scored: NDArray[np.bool_] | None = None  # the tokens whose prediction counts, if not all

    def trained(self, mask_documents: bool) -> NDArray[np.bool_]:
        """The tokens that carry a next-token loss."""
        trained = self.documents >= 0
        trained[:, 0] = False
        if mask_documents:
            trained[:, 1:] &= self.documents[:, 1:] == self.documents[:, :-1]
        return trained if self.scored is None else trained & self.scored

    @classmethod
    def padding(cls, rows: int, seq_len: int) -> "Samples":
        shape = (rows, seq_len + 1)
        return cls(np.zeros(shape, np.int64), np.full(shape, -1, np.int32))
