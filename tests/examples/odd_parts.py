"""A plug-in with what the examples lack: a frozen matrix, and layers that differ in size."""

from dataclasses import dataclass

from pipeloom.extend import Plugin, Projection, Sublayer


@dataclass(frozen=True)
class Tapered(Sublayer):
    hidden: int
    width: int

    @classmethod
    def of(cls, model, layer):
        return cls(model.hidden_size, model.ffn_size * (40 if layer == 0 else 1))

    def parts(self):
        return {
            "random_features": Projection(self.hidden, self.width, "column", trains=False),
            "readout": Projection(self.width, self.hidden, "row", bias=True),
        }

    def forward(self, own, x, batch):
        return own.readout(own.random_features(x).sin())


plugin = Plugin(parts={"tapered": Tapered})
