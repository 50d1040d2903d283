"""The shape of a model, with nothing left unset."""

from dataclasses import dataclass, field
from typing import Any, Self

from conf.schema import RopeConfig


@dataclass(frozen=True)
class Architecture:
    """All that decides which function a set of weights computes. Fields are `model.*` keys."""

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

    @property
    def blocks(self) -> str:
        """The whole model in the layout's letters."""
        return "E" + "t" * self.num_layers + "m" * self.mtp_layers + "L"

    @property
    def qkv_bias(self) -> bool:
        return self.family == "qwen2"

    @property
    def qk_norm(self) -> bool:
        return self.family == "qwen3"

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        return cls(**{**values, "rope": RopeConfig(**values["rope"])})
