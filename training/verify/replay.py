"""Makes the ranks route as one process did.

Top-k is discontinuous: where two scores all but tie, rounding picks the expert. So the ranks'
scores must match, their choices may differ only at such a tie, and the gradients are compared on
equal choices.
"""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from checkpoint.agreement import Gather
from conf.schema import MoeShape


class Recording:
    """The observer of the one process, which sees its tokens in order."""

    def __init__(self) -> None:
        self.seen: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def __call__(self, name: str, tokens: Tensor, scores: Tensor, picks: Tensor) -> Tensor:
        self.seen[name].append((picks.int(), scores.gather(1, picks[0])))
        return picks


class Replay:
    """The observer of a rank. All ranks make one together, from rank 0's recording."""

    def __init__(
        self, recording: Recording, moe: MoeShape, own: slice, device: torch.device, gather: Gather
    ) -> None:
        """`own` is this dp rank's slice of the step's tokens."""
        joined = {
            name: (torch.cat([p for p, _ in parts], 1), torch.cat([s for _, s in parts]))
            for name, parts in recording.seen.items()
        }
        self._expected: dict[str, tuple[Tensor, Tensor]] = {}
        shapes = gather({name: picks.shape for name, (picks, _) in joined.items()})[0]
        for name, shape in shapes.items():
            empty = torch.empty(shape, dtype=torch.int32, device=device)
            picks, scores = joined.get(name, (empty, empty[0].float()))
            dist.broadcast(picks, 0)
            dist.broadcast(scores, 0)
            self._expected[name] = picks[:, own].clone(), scores[own].clone()
        self._moe = moe
        self.decisions = self.near_ties = 0
        self.score_difference = 0.0  # the largest, relative to the largest score

    def __call__(self, name: str, tokens: Tensor, scores: Tensor, picks: Tensor) -> Tensor:
        expected_picks, expected_scores = self._expected[name]
        replayed = expected_picks[:, tokens].long()
        differs = (picks[0].sort().values != replayed[0].sort().values).any(1)
        error = (scores.gather(1, replayed[0]) - expected_scores[tokens]).abs().max()
        to_tie = (self._to_tie(scores, picks[0], replayed[0]) * differs).max()
        difference = torch.maximum(error, to_tie) / expected_scores.abs().max()
        self.score_difference = max(self.score_difference, difference.nan_to_num(torch.inf).item())
        self.decisions += len(scores)
        self.near_ties += int(differs.sum())
        return replayed

    def _to_tie(self, scores: Tensor, own: Tensor, replayed: Tensor) -> Tensor:
        """How far each token's scores would at least have to move to explain both choices."""
        moe = self._moe
        gap = (scores.gather(1, own) - scores.gather(1, replayed)).sum(1).abs() / (2 * own.shape[1])
        if moe.top_groups == moe.groups:
            return gap
        rated = scores.reshape(len(scores), moe.groups, -1).topk(2).values.sum(2)
        best = rated.topk(moe.top_groups + 1).values
        return torch.minimum(gap, (best[:, -2] - best[:, -1]) / 4)
