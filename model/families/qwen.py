"""Qwen2 and 2.5, with biases on queries, keys and values; and Qwen3, with QK-norm."""

from dataclasses import replace
from typing import Any, ClassVar

from model.architecture import Architecture
from model.blocks.attention import Attention
from model.families.llama import Llama
from model.families.settings import Settings


class _Qwen(Llama):
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    heads_divide_hidden = False

    def read(self, config: Settings) -> Architecture:
        model = super().read(config)
        if config["sliding_window"] is None or not config.flag("use_sliding_window"):
            return model
        return self.read_windows(model, config, self.unlisted_windows(config, model.num_layers))

    def unlisted_windows(self, config: Settings, num_layers: int) -> range:
        return range(config.count("max_window_layers", minimum=0), num_layers)

    def write(self, model: Architecture) -> dict[str, Any]:
        kinds = self.layer_types(model)
        if "sliding_attention" not in kinds:
            return super().write(model) | {"sliding_window": None}
        return super().write(model) | {
            "use_sliding_window": True,
            "sliding_window": model.sliding_window,
            "max_window_layers": kinds.index("sliding_attention"),
            "layer_types": kinds,
        }


class Qwen2(_Qwen):
    name = "qwen2"
    classes: ClassVar = {"qwen2": "Qwen2ForCausalLM"}
    stand_ins: ClassVar[tuple[str, ...]] = ("qwen2_moe",)
    biases = ()

    def attention(self, model: Architecture, number: int) -> Attention:
        return replace(super().attention(model, number), qkv_bias=True)

    def export_notices(self, tokenizer_json: bytes) -> list[str]:
        if _splits_like_qwen(tokenizer_json):
            return []
        return [
            "AutoTokenizer applies Qwen's own text rules to every qwen2 model, and this tokenizer "
            "has others. For exact ids, load it with PreTrainedTokenizerFast.from_pretrained."
        ]


class Qwen3(_Qwen):
    name = "qwen3"
    classes: ClassVar = {"qwen3": "Qwen3ForCausalLM"}
    defaults: ClassVar = {**_Qwen.defaults, "head_dim": 128}
    stand_ins: ClassVar[tuple[str, ...]] = ("qwen3_moe",)
    biases = ("attention_bias",)

    def attention(self, model: Architecture, number: int) -> Attention:
        head_norm = replace(self.norm(model), width=model.head_dim)
        return replace(super().attention(model, number), head_norm=head_norm)


def _splits_like_qwen(definition: bytes) -> bool:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_buffer(definition)
    if not (tokenizer.normalizer and tokenizer.pre_tokenizer):
        return False
    probe = tokenizer.normalizer.normalize_str("e\u0301 123")  # Qwen: NFC, and digit by digit
    words = [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(probe)]
    return words == ["\xc3\xa9", "\u0120", "1", "2", "3"]
