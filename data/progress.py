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
    seed: int  # this epoch's seed; a new seed applies from the next epoch, so nothing repeats
    tokens: int = 0  # read so far, in all epochs
    # The same position as epoch, slot and offset, so that resuming needs no search.
    epoch: int = 0
    slot: int = 0  # in the epoch's order of documents
    offset: int = 0  # in that slot's document
    # For conversations, whose slots are packed rows: the rows per epoch, and their length.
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

    # Dropped sources keep their positions.
    positions: dict[str, Position] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    drawn: dict[str, int] = field(default_factory=dict)  # samples since these weights were set
    cut_at_ends: bool = False  # whether masks also cut at end tokens, not only as the index says

    def to_json(self) -> dict[str, Any]:
        return {  # asdict is ten times slower, which matters with thousands of shards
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
