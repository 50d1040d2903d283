"""A model's settings, with nothing left unset."""

from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from conf.schema import LoraConfig, MoeShape, RopeConfig

_GROUPS = {"rope": RopeConfig, "moe": MoeShape, "lora": LoraConfig}


@dataclass(frozen=True)
class Architecture:
    """What a set of weights computes, and which of them train. Fields are `model.*` keys."""

    num_layers: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    ffn_size: int
    vocab_size: int
    mtp_layers: int = 0
    tie_embeddings: bool = False
    family: str = "llama"
    norm_eps: float = 1e-5
    rope: RopeConfig = field(default_factory=RopeConfig, hash=False)
    sliding_window: int | None = None
    sliding_layers: list[int] | None = field(default=None, hash=False)
    attention_bias: bool = False
    mlp_bias: bool = False
    moe: MoeShape = field(default_factory=MoeShape, hash=False)
    freeze: list[str] = field(default_factory=list, hash=False)
    lora: LoraConfig = field(default_factory=LoraConfig, hash=False)
    attention: str | None = None
    mlp: str | None = None
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    quantize: str | None = None
    head: str = "tokens"

    @property
    def blocks(self) -> str:
        """The whole model in the layout's letters."""
        return "E" + "t" * self.num_layers + "m" * self.mtp_layers + "L"

    def has_experts(self, layer: int) -> bool:
        moe = self.moe
        return moe.experts > 0 and layer >= moe.dense_layers and layer not in (moe.also_dense or ())

    @property
    def untuned(self) -> Self:
        """The same model without adapters, and with nothing frozen or quantized."""
        if not (self.freeze or self.lora.rank or self.quantize):
            return self
        return replace(self, freeze=[], lora=LoraConfig(), quantize=None)

    @classmethod
    def key_names(cls) -> list[str]:
        return [each.name for each in fields(Architecture)]

    def to_dict(self) -> dict[str, Any]:
        """The settings as plain values that JSON can hold."""
        groups = {key: asdict(getattr(self, key)) for key in _GROUPS}
        return {key: getattr(self, key) for key in self.key_names()} | groups

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        return cls(**values | {key: kind(**values.get(key, {})) for key, kind in _GROUPS.items()})
