"""The model families, and the catalog in which a model's names are looked up."""

from dataclasses import dataclass, field, replace
from typing import Any

from model.architecture import Architecture
from model.blocks.decoder import DecoderLayer
from model.blocks.model_spec import ModelSpec
from model.blocks.mtp import MultiTokenLayer
from model.blocks.sublayer import Sublayer
from model.blocks.vocabulary import RewardHead
from model.families.deepseek_v3 import DeepseekV3
from model.families.family import Family
from model.families.gemma3 import Gemma3
from model.families.gemma4 import Gemma4
from model.families.glm4_moe import Glm4Moe
from model.families.gpt_oss import GptOss
from model.families.llama import Llama
from model.families.mistral import Mistral, Mixtral
from model.families.qwen import Qwen2, Qwen2Moe, Qwen3, Qwen3Moe
from model.families.qwen3_5 import Qwen3Next, Qwen35, Qwen35Moe
from model.families.settings import Unsupported
from support.errors import UserError

FAMILIES = (
    *(Llama(), Mistral(), Qwen2(), Qwen3(), Gemma3()),
    *(Mixtral(), Qwen2Moe(), Qwen3Moe(), DeepseekV3(), Glm4Moe()),
    *(Qwen35(), Qwen35Moe(), Qwen3Next(), GptOss(), Gemma4()),
)


@dataclass(frozen=True)
class Catalog:
    families: dict[str, Family] = field(default_factory=lambda: {f.name: f for f in FAMILIES})
    parts: dict[str, type[Sublayer]] = field(default_factory=dict)  # only plug-ins add these

    def by_model_type(self) -> dict[str, Family]:
        """The first family to list a type owns it, so a plug-in that inherits one takes nothing."""
        owners: dict[str, Family] = {}
        for family in self.families.values():
            owners |= {
                kind: family for kind in (*family.classes, *family.wrappers) if kind not in owners
            }
        return owners

    def missing(self, model: Architecture) -> list[str]:
        """The settings that name something that this catalog lacks, as `model.key=value`."""
        known = {"family": [*self.families], "attention": [*self.parts], "mlp": [*self.parts]}
        names = {key: getattr(model, key) for key in known}
        return [f"model.{key}={n}" for key, n in names.items() if n and n not in known[key]]

    def family(self, model: Architecture) -> Family:
        if missing := self.missing(model):
            parts = f", and the parts {', '.join(self.parts)}" if self.parts else ""
            raise UserError(
                f"{missing[0]} is not known\nThere are the families {', '.join(self.families)}"
                f"{parts}. For others, name their file in plugins=[...]."
            )
        return self.families[model.family]

    def default_options(self, model: Architecture) -> dict[str, Any]:
        options = dict(self.family(model).options)
        for name in filter(None, (model.attention, model.mlp)):
            options |= self.parts[name].options
        return options

    def specs(self, model: Architecture) -> ModelSpec:
        family = self.family(model)
        model = replace(model, options=self.default_options(model) | model.options)
        try:
            embedding, output = family.embedding(model), family.output(model)
            numbers = *range(model.num_layers), family.mtp_layer_number(model)
            *layers, mtp_layer = (self._layer(model, number) for number in numbers)
        except Unsupported as error:
            raise UserError(f"in model.options, {error}\nCorrect or remove it.") from error
        if model.head == "score":
            output = replace(output, head=RewardHead(1, model.hidden_size))
        final_norm = None
        if family.mtp_capacity and model.mtp_layers:
            final_norm = replace(output.norm, shared_as="norm.weight")
            output = replace(output, norm=final_norm, norms_each_depth=False)
        depths = range(1, model.mtp_layers + 1)
        mtp = (MultiTokenLayer(embedding, mtp_layer, depth, final_norm) for depth in depths)
        return ModelSpec(embedding, tuple(layers), tuple(mtp), output)

    def _layer(self, model: Architecture, number: int) -> DecoderLayer:
        layer = self.families[model.family].layer(model, number)
        if model.attention:
            layer = replace(layer, attention=self.parts[model.attention].of(model, number))
        if model.mlp:
            layer = replace(layer, mlp=self.parts[model.mlp].of(model, number))
        return layer
