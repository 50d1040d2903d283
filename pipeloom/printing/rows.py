"""A training row as text, with its trained tokens marked."""

from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from rich.text import Text

from data.samples import Samples
from data.tokenizing.tokenizer import HuggingFaceTokenizer
from support.text import counted, shown

OPENS, CLOSES = "⟦", "⟧"
_OWN_MARKS = {ord(mark): ascii(mark)[1:-1] for mark in (OPENS, CLOSES)}


def row_as_text(
    number: int,
    row: Samples,
    targets: NDArray[np.bool_],
    tokenizer: HuggingFaceTokenizer,
    pairs: bool,
) -> Text:
    """Render a one-row batch, whose `targets` are True where they carry a loss.

    The data is indented and escaped, so it can't pass for our marks.
    """
    (tokens,), (documents,), trained = row.tokens, row.documents, np.append(False, targets)
    used = int((documents >= 0).sum())
    counts = f"{counted(used, 'token')}, {trained.sum():,} trained, {len(tokens) - used:,} padding"
    text = Text.assemble((f"\nRow {number}: {counts}", "bold"))
    for document in range(documents.max() + 1):
        own = np.flatnonzero(documents == document)
        side = f"{document // 2 + 1:>3}. {('Chosen', 'Rejected')[document % 2]}:\n     "
        text.append(f"\n{side}" if pairs else f"\n{document + 1:>3}. ", "bold")
        done = written = 0
        for trains, run in groupby(trained[own].tolist()):
            done += len(list(run))
            # Decode from the document's start each time, as a decoder may drop a leading space.
            decoded = tokenizer.decode(tokens[own[:done]].tolist())
            lines = [shown(line).translate(_OWN_MARKS) for line in decoded[written:].split("\n")]
            piece, written = "\n     ".join(lines), len(decoded)
            text.append(f"{OPENS}{piece}{CLOSES}" if trains else piece, "green" if trains else "")
        text.rstrip()
    return text
