"""Cuts sources into the parts that are trained and validated on, and weighs them."""

import math
from dataclasses import dataclass, replace
from pathlib import PurePath

import numpy as np

from conf.errors import UserError
from conf.messages import Notify, shown
from data.chat.packing import Packing
from data.sources import Source


@dataclass(frozen=True)
class Portion:
    """The tokens of a source from `start` up to `end`."""

    source: Source
    start: int
    end: int
    weight: float = 0.0  # its share of the training samples
    label: str = ""  # its entry's name in metrics; a folder's shards share one
    packing: Packing | None = None  # set if the source holds conversations

    @property
    def tokens(self) -> int:
        """The tokens that one epoch of it takes. Packed rows count with their padding."""
        return self.packing.rows * self.packing.seq_len if self.packing else self.end - self.start

    @property
    def own_tokens(self) -> int:
        return self.packing.tokens if self.packing else self.tokens

    @property
    def key(self) -> str:
        """Sources are identified by content, not by path, so that their files may move."""
        return self.source.contents.fingerprint


def labels_of(entries: list[str]) -> list[str]:
    """Each entry's last path component, or the whole paths if those are not unique."""
    names = [PurePath(entry).name or entry for entry in entries]
    return names if len(set(names)) == len(names) else entries


def refuse_doubles(sources: list[Source]) -> None:
    seen: dict[str, Source] = {}
    for source in sources:
        first = seen.setdefault(source.contents.fingerprint, source)
        if first is not source:
            raise UserError(
                f"data.sources has the same content twice: {shown(first.name)} and "
                f"{shown(source.name)}\nList it once, with a larger weight if you want more of it."
            )


def held_out_start(source: Source, fraction: float) -> int:
    """Where the held-out end starts: at a document, unless that misses the share by over half."""
    total = source.contents.tokens
    if source.chat:
        count = source.contents.documents
        held = min(max(round(count * fraction), fraction > 0), count - 1)
        return int(source.open().starts(np.array([count - held]))[0])
    wanted = round(total * fraction)
    if not wanted:
        return total
    cut = total - wanted
    around = source.open().edges(cut, cut + 1).tolist()
    nearest: int = min(around, key=lambda start: abs(start - cut))
    return nearest if abs(nearest - cut) <= min(wanted, cut) / 2 else cut


def weigh(groups: list[list[Portion]], given: list[float | None]) -> list[Portion]:
    """With no weight given, sources count by size; beside weighted ones, a bare path counts 1."""
    by_size = all(weight is None for weight in given)
    sizes = [max(1, sum(part.tokens for part in group)) for group in groups]
    weights = sizes if by_size else [1 if weight is None else weight for weight in given]
    total = math.fsum(weights)
    if not total:
        raise UserError("every weight in data.sources is 0\nGive a source a weight above 0.")
    return [
        replace(part, weight=weight / total * (part.tokens / size))
        for group, weight, size in zip(groups, weights, sizes, strict=True)
        for part in group
        if weight and part.tokens
    ]


def check_length(group: list[Portion], seq_len: int, notify: Notify) -> None:
    if all(part.packing for part in group):  # a row may be partly empty
        return
    tokens, names = sum(part.tokens for part in group), [part.source.name for part in group]
    if tokens <= seq_len:
        raise UserError(
            f"train.seq_len={seq_len} is longer than the data: a sample needs {seq_len + 1:,} "
            f"tokens, and {first_of(names)} has {tokens:,} to train on\n"
            "Lower train.seq_len, or give more text (a folder or glob is one source)."
        )
    if short := [part.source.name for part in group if part.tokens <= seq_len and not part.packing]:
        notify(f"{first_of(short)} is shorter than a sample, so it repeats within one")


def first_of(names: list[str]) -> str:
    """The first name and a count of the others, so that one notice covers all shards."""
    return shown(names[0]) + (f" (and {len(names) - 1:,} more)" if len(names) > 1 else "")
