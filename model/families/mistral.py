"""Mistral: a Llama with a sliding window and no biases."""

from typing import Any, ClassVar

from model.architecture import Architecture
from model.families.llama import Llama
from model.families.settings import Settings


class Mistral(Llama):
    name = "mistral"
    # transformers uses Ministral's class when the layers differ in their windows.
    classes: ClassVar = {"mistral": "MistralForCausalLM", "ministral": "MinistralForCausalLM"}
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    stand_ins: ClassVar[tuple[str, ...]] = ("mixtral",)
    biases = ()
    heads_divide_hidden = False

    def read(self, config: Settings) -> Architecture:
        model = super().read(config)
        if config["sliding_window"] is None:
            return model
        return self.read_windows(model, config, range(model.num_layers))

    def write(self, model: Architecture) -> dict[str, Any]:
        kinds = self.layer_types(model)
        window = model.sliding_window if "sliding_attention" in kinds else None
        mixed = {"model_type": "ministral", "layer_types": kinds} if len(set(kinds)) > 1 else {}
        return super().write(model) | {"sliding_window": window} | mixed
