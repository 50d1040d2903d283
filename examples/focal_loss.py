"""An objective: cross-entropy that spends less on the tokens that the model already knows.

pipeloom train 'plugins=[examples/focal_loss.py]' objective.kind=focal objective.options.gamma=1
"""

from dataclasses import dataclass

from pipeloom.extend import Plugin, TokenObjective


@dataclass(frozen=True)
class FocalLoss(TokenObjective):
    gamma: float = 2.0

    def token_losses(self, logprobs, fields):
        return -logprobs * (1 - logprobs.exp()).clamp(min=1e-6) ** self.gamma


plugin = Plugin(objectives={"focal": FocalLoss})
