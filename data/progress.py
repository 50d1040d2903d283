"""How far training has read: what a checkpoint stores of the data."""

from dataclasses import dataclass, field
from typing import Any

from conf.errors import UserError

_VERSION = 1


@dataclass(frozen=True)
class Position:
    """The token of a source that its next sample starts on."""

    name: str
    end: int  # training reads the source up to this token
    seed: int  # of this epoch's order: a new seed waits for the next epoch, so nothing repeats
    tokens: int = 0  # read so far, in all epochs
    # The same place again, in the form that needs no search.
    epoch: int = 0
    slot: int = 0  # in the epoch's order of documents
    offset: int = 0  # in that slot's document
    # Of conversations, whose slots are packed rows: how many an epoch has, and of what length.
    rows: int = 0
    seq_len: int = 0

    def to_json(self) -> dict[str, Any]:
        fields = dict(vars(self))
        if not self.rows:
            del fields["rows"], fields["seq_len"]
        return fields


@dataclass(frozen=True)
class Progress:
    """The tables are keyed by a source's fingerprint."""

    positions: dict[str, Position] = field(default_factory=dict)  # of past sources too
    weights: dict[str, float] = field(default_factory=dict)
    drawn: dict[str, int] = field(default_factory=dict)  # samples since these weights were set
    cut_at_ends: bool = False  # masks followed end tokens; in version 0.1.0, the index alone

    def to_json(self) -> dict[str, Any]:
        return {  # asdict takes ten times as long, which tells with thousands of shards
            "version": _VERSION,
            "positions": {key: position.to_json() for key, position in self.positions.items()},
            "weights": dict(self.weights),
            "drawn": dict(self.drawn),
            **({"cut_at_ends": True} if self.cut_at_ends else {}),
        }

    @classmethod
    def from_json(cls, state: dict[str, Any]) -> "Progress":
        try:
            if state["version"] > _VERSION:
                raise UserError("the checkpoint is from a later Pipeloom\nUpgrade Pipeloom.")
            positions = {key: Position(**fields) for key, fields in state["positions"].items()}
            weights = dict(state["weights"])
            drawn = {key: state["drawn"][key] for key in weights}
            return cls(positions, weights, drawn, state.get("cut_at_ends", False))
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise UserError(
                f"the checkpoint's data positions are damaged ({error!r})\n"
                "Load an earlier checkpoint, or set checkpoint.weights_only=true."
            ) from None
