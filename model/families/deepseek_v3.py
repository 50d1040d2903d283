"""DeepSeek-V3, whose design Kimi K2 and Moonlight share: latent attention and sigmoid routing."""

from dataclasses import replace
from typing import Any, ClassVar

from conf.errors import UserError
from model.architecture import Architecture
from model.blocks.attention import Rotary
from model.blocks.decoder import DecoderLayer
from model.blocks.latent_attention import LatentAttention
from model.families.rope import read_rope, rope_group, yarn_growth
from model.families.settings import Settings, Unsupported
from model.families.sigmoid_routed import SigmoidRouted

_MSCALE = "rope_mscale_all_dim"  # with scaled RoPE, it sharpens the softmax


class DeepseekV3(SigmoidRouted):
    """`model.head_dim` is the part of a query or key that RoPE does not rotate."""

    name = "deepseek_v3"
    classes: ClassVar = dict.fromkeys(["deepseek_v3", "kimi_k2"], "DeepseekV3ForCausalLM")
    defaults: ClassVar = {
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "n_shared_experts": 1,
        "first_k_dense_replace": 3,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
    }
    # Unset widths have the published proportions to `model.head_dim`; queries then have no latent.
    options: ClassVar = {
        **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "v_head_dim"]),
        "rope_interleave": True,
        _MSCALE: None,
    }

    def layer(self, model: Architecture, number: int) -> DecoderLayer:
        if model.num_kv_heads != model.num_heads or model.sliding_window:
            raise UserError(
                "latent attention has a key for each head, and no window\n"
                "Remove model.num_kv_heads and model.sliding_window."
            )
        return replace(super().layer(model, number), attention=self.latent_attention(model))

    def latent_attention(self, model: Architecture) -> LatentAttention:
        options, plain = Settings(self.options | model.options), model.head_dim
        turned = options.count("qk_rope_head_dim", max(plain // 4 * 2, 2))
        if turned % 2:
            raise Unsupported("qk_rope_head_dim is odd, and RoPE turns pairs")
        mscale = options.number(_MSCALE) if options[_MSCALE] else 0
        return LatentAttention(
            model.hidden_size,
            model.num_heads,
            query_rank=None if options["q_lora_rank"] is None else options.count("q_lora_rank"),
            kv_rank=options.count("kv_lora_rank", 4 * plain),
            plain_dim=plain,
            rotary=Rotary(turned, model.rope),
            value_dim=options.count("v_head_dim", plain),
            scale=(1 + mscale * yarn_growth(model.rope.factor)) ** 2 * (plain + turned) ** -0.5,
            interleaved=options.flag("rope_interleave"),
            bias=model.attention_bias,
        )

    def read(self, config: Settings) -> Architecture:
        config.require("num_key_value_heads", config.count("num_attention_heads"))
        rope = read_rope(config, config.count("max_position_embeddings"))
        plain = Settings(config, head_dim=config.count("qk_nope_head_dim"))
        options = {name: config.get(name, default) for name, default in self.options.items()}
        options[_MSCALE] = rope_group(config).get("mscale_all_dim") if rope.factor > 1 else None
        model = replace(self.with_experts(self.read_shape(plain, rope), config), options=options)
        self.latent_attention(model)  # so that a wrong width is reported as the config's
        return model

    def write(self, model: Architecture) -> dict[str, Any]:
        attention, config = self.latent_attention(model), super().write(model)
        del config["head_dim"]  # transformers sets it to the RoPE part
        growth, all_dims = yarn_growth(model.rope.factor), model.options.get(_MSCALE)
        if growth and all_dims:
            scales = {"mscale_all_dim": all_dims}
            if gain := model.rope.attention_factor:  # other readers know this only as mscale
                scales["mscale"] = round((gain * (1 + growth * all_dims) - 1) / growth, 9)
            config["rope_scaling"] |= scales
            config["rope_parameters"] |= scales
        return config | {
            "q_lora_rank": attention.query_rank,
            "kv_lora_rank": attention.kv_rank,
            "qk_nope_head_dim": attention.plain_dim,
            "qk_rope_head_dim": attention.rotary.head_dim,
            "v_head_dim": attention.value_dim,
            "rope_interleave": attention.interleaved,
        }
