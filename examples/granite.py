"""A model family: IBM's dense Granite, which is a Llama with four multipliers.

pipeloom train 'plugins=[examples/granite.py]' model.family=granite model.options.logits_scaling=8
"""

from dataclasses import replace
from typing import ClassVar

from pipeloom.extend import Llama, Plugin


class Granite(Llama):
    name = "granite"
    classes: ClassVar = {"granite": "GraniteForCausalLM"}
    options: ClassVar = {
        "embedding_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "logits_scaling": 1.0,
    }
    stand_ins = ()

    def embedding(self, model):
        return replace(super().embedding(model), scale=model.options["embedding_multiplier"])

    def attention(self, model, number):
        scale = model.options["attention_multiplier"]
        return replace(super().attention(model, number), scale=scale)

    def layer(self, model, number):
        scale = model.options["residual_multiplier"]
        return replace(super().layer(model, number), residual_scale=scale)

    def head(self, model):
        return replace(super().head(model), scale=1 / model.options["logits_scaling"])

    def read(self, config):
        options = {name: config.number(name, default) for name, default in self.options.items()}
        return replace(super().read(config), options=options)

    def write(self, model):
        return super().write(model) | self.options | model.options


plugin = Plugin(families=[Granite()])
