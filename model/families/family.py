"""A model family: the specs of its blocks, and its form in transformers' files."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from model.architecture import Architecture
from model.blocks.decoder import DecoderLayer
from model.blocks.router import BIAS
from model.blocks.vocabulary import Lookup, Output
from model.families.published_mtp import as_further_layer
from model.families.settings import Settings
from model.parameters import model_parameters


class Family(ABC):
    """Most families subclass `Llama`, and say only what differs."""

    name: ClassVar[str]  # the value of `model.family`
    classes: ClassVar[dict[str, str]]  # transformers' class for each `model_type` that it reads
    defaults: ClassVar[dict[str, Any]] = {}  # what transformers assumes for keys that are left out
    options: ClassVar[dict[str, Any]] = {}  # its own `model.options`, with their defaults
    stand_ins: ClassVar[tuple[str, ...]] = ()  # fallback families for an export
    needs_experts: ClassVar[bool] = False
    publishes_router_bias: ClassVar[bool] = False
    publishes_mtp: ClassVar[bool] = False  # whether its published files hold `m` blocks

    @abstractmethod
    def embedding(self, model: Architecture) -> Lookup: ...

    @abstractmethod
    def layer(self, model: Architecture, number: int) -> DecoderLayer: ...

    @abstractmethod
    def output(self, model: Architecture) -> Output: ...

    @abstractmethod
    def read(self, config: Settings) -> Architecture:
        """Read a config.json. Raise Unsupported for a setting that we would compute differently."""

    @abstractmethod
    def write(self, model: Architecture) -> dict[str, Any]:
        """A config.json, with its `model_type`. An export checks that it reads back the same."""

    def published_name(self, name: str) -> str:
        """What transformers' files call one of our parameters."""
        if name.startswith("embedding."):
            return name.replace("embedding.", "model.embed_tokens.")
        return name if name.startswith("lm_head.") else f"model.{name}"

    def published_names(self, model: Architecture) -> dict[str, str]:
        """The published name of each parameter that the family's files can hold."""
        return {
            name: self.published_name(as_further_layer(name, model.num_layers))
            for name in model_parameters(model.untuned)
            if self.publishes_mtp or not name.startswith("mtp.")
            if self.publishes_router_bias or not name.endswith(BIAS)
        }

    def export_notices(self, tokenizer_json: bytes) -> list[str]:
        return []
