"""A model family: the specs of its blocks, and its form in transformers' files."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar, NamedTuple

from model.architecture import Architecture
from model.balance import BIAS
from model.blocks.decoder import DecoderLayer
from model.blocks.vocabulary import Lookup, Output
from model.families.settings import Settings
from model.families.tensors import (
    MTP,
    Shapes,
    TensorMap,
    TensorSlice,
    mtp_as_decoder_layer,
    with_fused_experts,
)
from model.parameters import EMBEDDING, HEAD, SCORE


class Wrapper(NamedTuple):
    """A multimodal model, which has one of the family's as its `text_config`."""

    text_type: str
    classes: tuple[str, ...]
    prefix: str = "model.language_model."  # of the text model's tensors, as they are published
    ties_embeddings: bool = True  # unless it says otherwise; its text model has no say
    ignored: tuple[str, ...] = ()  # keys of the text model that have no effect inside it
    needs_pad_id: bool = False  # its forward pass fails without one


class Family(ABC):
    """Most families subclass `Llama`, and say only what differs."""

    name: ClassVar[str]  # the value of `model.family`
    classes: ClassVar[dict[str, str]]  # transformers' class for each `model_type` that it reads
    defaults: ClassVar[dict[str, Any]] = {}  # what transformers assumes for keys that are left out
    # Those of `classes` that an export keeps if its source had them, with their other defaults.
    variants: ClassVar[dict[str, dict[str, Any]]] = {}
    wrappers: ClassVar[dict[str, Wrapper]] = {}  # by `model_type`
    options: ClassVar[dict[str, Any]] = {}  # its own `model.options`, with their defaults
    stand_ins: ClassVar[tuple[str, ...]] = ()  # the families that an export may fall back to
    needs_experts: ClassVar[bool] = False
    publishes_router_bias: ClassVar[bool] = False
    publishes_fused_experts: ClassVar[bool] = False
    mtp_capacity: ClassVar[int] = 0  # how many `m` blocks its published files can hold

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

    def settings(self, document: dict[str, Any]) -> Settings:
        """A config.json, with what transformers assumes for the keys that it leaves out."""
        return Settings(
            self.defaults | self.variants.get(str(document.get("model_type")), {}) | document
        )

    def mtp_layer_number(self, model: Architecture) -> int:
        """The decoder layer that an `m` block's is like."""
        return max(model.num_layers - 1, 0)

    def published_mtp_name(self, name: str, model: Architecture) -> str:
        return self.published_name(mtp_as_decoder_layer(name, model.num_layers))

    def published_name(self, name: str) -> str:
        """What transformers' files call one of our parameters."""
        if name.startswith("embedding."):
            return name.replace("embedding.", "model.embed_tokens.")
        return name if name in (HEAD, SCORE) else f"model.{name}"

    def map_tensors(
        self, model: Architecture, shapes: Shapes, stored: Collection[str]
    ) -> TensorMap:
        """Where each parameter of `shapes` lies in the family's files, if they can hold it.

        An import gives the names of the tensors that are `stored`, since files differ in form. An
        export gives none, and gets the form that most programs read.
        """
        tensors = {
            name: TensorSlice(published, shape)
            for name, shape in shapes.items()
            if (published := self._tensor_name(name, model))
        }
        embedding, head = tensors[EMBEDDING], self.published_name(HEAD)
        if model.tie_embeddings and head in stored and embedding.tensor not in stored:
            tensors[EMBEDDING] = embedding._replace(tensor=head)

        def is_fused(stack: str) -> bool:
            if stored:
                return stack in stored
            return self.publishes_fused_experts and not stack.startswith(MTP)

        return with_fused_experts(tensors, model.moe.experts, is_fused)

    def tensor_copies(self, model: Architecture) -> dict[str, str]:
        """Tensors that repeat a parameter, with its name. They are exported, and not imported."""
        return {}

    def export_notices(self, tokenizer_json: bytes) -> list[str]:
        return []

    def _tensor_name(self, name: str, model: Architecture) -> str | None:
        if name.endswith(BIAS) and not self.publishes_router_bias:
            return None
        if not name.startswith(MTP):
            return self.published_name(name)
        has_room = int(name.split(".")[1]) < self.mtp_capacity
        return self.published_mtp_name(name, model) if has_room else None
