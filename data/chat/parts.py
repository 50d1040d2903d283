"""Packs the parts of a corpus that hold conversations, and tells what that does to them."""

import math
from dataclasses import replace

import numpy as np

from conf.errors import UserError
from conf.messages import Notify, counted, shown
from conf.progress import progress
from data.chat.packing import best_fit, plan_packing
from data.indexed import Numbers
from data.parts import Portion

_ROW_STEP = 64  # tokens
_AT_ONCE = 2**20  # conversations
_FULL, _TRIED = 0.97, 4096  # rows grow until this many conversations fill this share of them
_FEWEST_ROWS = 256  # but a small data set needs its steps more than full rows


def fitting_length(parts: list[Portion], least: int, most: int) -> int:
    """A seq_len that holds the parts' longest conversation and packs well."""
    longest, tokens, tried = 0, 0, []
    for source in {part.key: part.source for part in parts if part.source.chat}.values():
        file, count = source.open(), source.contents.documents
        tokens += source.contents.tokens
        for first in range(0, count, _AT_ONCE):
            lengths = np.diff(file.starts(np.arange(first, min(first + _AT_ONCE, count) + 1)))
            longest = max(longest, int(lengths.max()))
            tried.append(_evenly_picked(lengths))
    seq_len = min(max(math.ceil((longest - 1) / _ROW_STEP) * _ROW_STEP, least), most)
    lengths = _evenly_picked(np.concatenate(tried))
    while seq_len < min(most, tokens / (2 * _FEWEST_ROWS)) and _fill(lengths, seq_len) < _FULL:
        seq_len = min(2 * seq_len, most)
    return seq_len


def _evenly_picked(lengths: Numbers) -> Numbers:
    return lengths[:: math.ceil(len(lengths) / _TRIED)].copy()


def _fill(lengths: Numbers, seq_len: int) -> float:
    size = seq_len + 1
    return float(lengths.sum()) / (len(best_fit(lengths, size)) * size)


def packed(part: Portion, seq_len: int, live: Notify) -> Portion:
    """Plan the packing of a part that holds conversations. Plain text is returned as it is."""
    if not part.source.chat:
        return part
    file = part.source.open()
    conversations = range(file.document_at(part.start), file.document_at(part.end - 1) + 1)
    with progress(f"packing {shown(part.source.name)}", len(conversations), live) as meter:
        return replace(part, packing=plan_packing(file, conversations, seq_len, meter.advance))


def report_packing(parts: list[Portion], purpose: str, notify: Notify) -> None:
    """One notice for all the shards of an entry. `purpose` is training or validation."""
    for label in dict.fromkeys(part.label for part in parts if part.packing):
        packings = [part.packing for part in parts if part.packing and part.label == label]
        rows, size = sum(each.rows for each in packings), packings[0].seq_len + 1
        count = sum(len(each.conversations) for each in packings)
        tokens, cut = sum(each.tokens for each in packings), sum(each.cut for each in packings)
        left_out = sum(each.left_out for each in packings)
        enough = f"train.seq_len={max(each.longest for each in packings) - 1} fits them all."
        if not rows and purpose == "training":
            raise UserError(
                f"no conversation of {shown(label)} reaches a reply within train.seq_len={size - 1}"
                f"\nRaise it: {enough}"
            )
        notify(
            f"{shown(label)}, for {purpose}: {counted(count - left_out, 'conversation')} in "
            f"{counted(rows, 'row')}, {tokens / max(rows * size, 1):.1%} full; "
            f"{sum(each.trained_tokens for each in packings):,} of {tokens:,} tokens carry a loss"
        )
        if cut or left_out:
            notify(
                f"{shown(label)}, for {purpose}: {counted(cut + left_out, 'conversation')} longer "
                f"than a row: {cut:,} cut short, and {left_out:,} left out as no reply begins in "
                f"time. {enough}"
            )
