"""Tells how a corpus differs from the one that a checkpoint's positions come from."""

from pathlib import Path
from typing import Any

from conf.errors import UserError
from conf.messages import shown
from data.parts import Portion, first_of
from data.progress import Progress
from data.reference import REFERENCE_NAME


def resume_notices(
    training: tuple[Portion, ...], validation: tuple[Portion, ...], state: dict[str, Any]
) -> list[str]:
    saved = Progress.from_json(state)
    names = {_place(position.name) for position in saved.positions.values()}
    held_out = {part.key for part in validation}
    notices, new, leaking, repacked = [], [], [], []
    for part in training:
        name, position = part.source.name, saved.positions.get(part.key)
        if position is None and _place(name) in names:
            notices.append(_changed(name))
        elif position is None:
            new.append(name)
        elif position.tokens and position.end > part.end and part.key in held_out:
            leaking.append(name)
        if position and part.packing and position.slot:
            changed = (position.seq_len, position.end) != (part.packing.seq_len, part.end)
            repacked += [name] * changed
    weights = {part.key: part.weight for part in training}
    gone = saved.weights.keys() - weights.keys()
    left = [position.name for key, position in saved.positions.items() if key in gone]
    for sources, news in (
        (new, "is a new source, and starts at its beginning"),
        (leaking, "now holds out text that may have been trained on"),
        (repacked, "is packed anew, so this epoch may repeat or miss some of its conversations"),
        (left, "has left the blend; its position is kept"),
    ):
        if sources:
            notices.append(f"{first_of(sources)} {news}")
    if weights.keys() == saved.weights.keys() and weights != saved.weights:
        notices.append("The blend's weights changed; each source goes on from its position")
    return notices


def _place(name: str) -> str:
    return name if name == REFERENCE_NAME else str(Path(name).expanduser().absolute())


def _changed(name: str) -> str:
    if name == REFERENCE_NAME:  # it comes with the interpreter, so users cannot put it back
        return f"{name} has changed since the checkpoint, and starts at its beginning"
    raise UserError(
        f"the content of {shown(name)} has changed since the checkpoint, so its position is void\n"
        "Restore it, or rename it (a link will do) to train on it as a new source."
    )
