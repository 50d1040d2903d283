"""A block part: Primer's feed-forward network, with no gate and a squared ReLU.

pipeloom train 'plugins=[examples/squared_relu.py]' model.mlp=squared_relu model.options.expansion=3
"""

from dataclasses import dataclass
from typing import ClassVar

from pipeloom.extend import Plugin, Projection, Sublayer, elementwise


@dataclass(frozen=True)
class SquaredRelu(Sublayer):
    hidden: int
    width: int

    options: ClassVar = {"expansion": 4}
    context_parallel: ClassVar = True  # it treats each token alone

    @classmethod
    def of(cls, model, layer):
        return cls(model.hidden_size, int(model.options["expansion"] * model.hidden_size))

    def parts(self):
        return {
            "up_proj": Projection(self.hidden, self.width, "column"),
            "down_proj": Projection(self.width, self.hidden, "row"),
        }

    def forward(self, own, x, batch):
        return own.down_proj(own.up_proj(x).relu().square())

    def effort(self, work):
        """Optional. The projections are priced already; this adds the activation's bytes."""
        inner = work.split(self.width)
        return super().effort(work) + elementwise(forward=4 * inner, backward=8 * inner)


plugin = Plugin(parts={"squared_relu": SquaredRelu})
