"""Direct preference optimization and its relatives, by TRL's names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from model.objectives.pairs import PairObjective, Replies
from support.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

_WITHOUT_REFERENCE = ("simpo", "orpo")


@dataclass(frozen=True)
class Dpo(PairObjective):
    loss: str = "sigmoid"
    beta: float = 0.1
    label_smoothing: float = 0.0
    margin: float | None = None

    tuning_rates: ClassVar = 1e-6, 1e-5

    def __post_init__(self) -> None:
        for key, loss in ("label_smoothing", "robust"), ("margin", "simpo"):
            if getattr(self, key) and self.loss != loss:
                raise UserError(
                    f"objective.{key} has no effect with objective.loss={self.loss}\n"
                    f"Remove it, or set objective.loss={loss}."
                )

    @property
    def needs_reference(self) -> bool:
        return self.loss not in _WITHOUT_REFERENCE

    def rewards(self, replies: Replies) -> Tensor:
        gain = replies.total - replies.reference
        return self.beta * (gain if self.needs_reference else gain / replies.length)

    def pair_losses(self, chosen: Replies, rejected: Replies) -> Tensor:
        from torch.nn.functional import logsigmoid

        beta, (won, lost) = self.beta, (side.total - side.reference for side in (chosen, rejected))
        mean_won, mean_lost = won / chosen.length, lost / rejected.length
        match self.loss:
            case "sigmoid_norm":
                return -logsigmoid(beta * (mean_won - mean_lost))
            case "hinge":
                return (1 - beta * (won - lost)).relu()
            case "ipo":
                return (mean_won - mean_lost - 1 / (2 * beta)).square()
            case "robust":
                logit, flips = beta * (won - lost), self.label_smoothing
                flipped = flips * logsigmoid(-logit) - (1 - flips) * logsigmoid(logit)
                return flipped / (1 - 2 * flips)
            case "apo_zero":
                return (-beta * won).sigmoid() + (beta * lost).sigmoid()
            case "simpo":
                margin = 0.5 if self.margin is None else self.margin
                return -logsigmoid(beta * (mean_won - mean_lost) - margin)
            case "orpo":
                return -mean_won - beta * logsigmoid(_log_odds(mean_won) - _log_odds(mean_lost))
        return -logsigmoid(beta * (won - lost))


def _log_odds(logprobs: Tensor) -> Tensor:
    return logprobs - (-logprobs.clamp(max=-1e-7).expm1()).log()
