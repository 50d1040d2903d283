"""A plain PyTorch Llama, cut into stages. It shares no code with Pipeloom's model."""

import torch
from torch import nn
from torch.nn import functional as F


class Projections(nn.Module):
    """Several linear maps of one input: one matrix if fused, else one each."""

    def __init__(self, width, sizes, fused):
        super().__init__()
        self.sizes, self.fused = sizes, fused
        rows = [sum(sizes)] if fused else sizes
        self.linears = nn.ModuleList(nn.Linear(width, count, bias=False) for count in rows)

    def forward(self, x):
        if self.fused:
            return self.linears[0](x).split(self.sizes, -1)
        return [linear(x) for linear in self.linears]

    def load(self, *weights):
        weights = [torch.cat(weights)] if self.fused else weights
        for linear, weight in zip(self.linears, weights, strict=True):
            linear.weight.copy_(weight)


class Layer(nn.Module):
    def __init__(self, shape, fused):
        super().__init__()
        hidden, self.head_dim = shape.hidden_size, shape.head_dim
        query, key = shape.num_heads * shape.head_dim, shape.num_kv_heads * shape.head_dim
        self.attention_norm = nn.RMSNorm(hidden, shape.norm_eps)
        self.qkv = Projections(hidden, [query, key, key], fused)
        self.out = nn.Linear(query, hidden, bias=False)
        self.mlp_norm = nn.RMSNorm(hidden, shape.norm_eps)
        self.gate_up = Projections(hidden, [shape.ffn_size] * 2, fused)
        self.down = nn.Linear(shape.ffn_size, hidden, bias=False)

    def forward(self, x, cos, sin):
        q, k, v = (
            part.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for part in self.qkv(self.attention_norm(x))
        )
        q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x))
        return x + self.down(F.silu(gate) * up)

    def load(self, weight):
        self.attention_norm.weight.copy_(weight("input_layernorm"))
        self.qkv.load(*(weight(f"self_attn.{letter}_proj") for letter in "qkv"))
        self.out.weight.copy_(weight("self_attn.o_proj"))
        self.mlp_norm.weight.copy_(weight("post_attention_layernorm"))
        self.gate_up.load(weight("mlp.gate_proj"), weight("mlp.up_proj"))
        self.down.weight.copy_(weight("mlp.down_proj"))


class LlamaStage(nn.Module):
    def __init__(self, setup, blocks, fused):
        super().__init__()
        shape, kinds = setup.architecture, {block.kind for block in blocks}
        hidden, vocabulary = shape.hidden_size, shape.vocab_size
        self.bf16 = setup.precision == "bf16"
        self.embedding = nn.Embedding(vocabulary, hidden) if "E" in kinds else None
        self.layers = nn.ModuleDict(
            {str(number): Layer(shape, fused) for kind, number in blocks if kind == "t"}
        )
        self.norm = nn.RMSNorm(hidden, shape.norm_eps) if "L" in kinds else None
        self.lm_head = nn.Linear(hidden, vocabulary, bias=False) if "L" in kinds else None

        frequencies = shape.rope.theta ** -(torch.arange(0, shape.head_dim, 2) / shape.head_dim)
        angles = torch.outer(torch.arange(setup.seq_len), frequencies).repeat(1, 2)
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        self.register_buffer("cos", angles.cos().to(dtype))
        self.register_buffer("sin", angles.sin().to(dtype))

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.bf16):
            if self.embedding is not None:
                x = self.embedding(x)
            for layer in self.layers.values():
                x = layer(x, self.cos, self.sin)
            return x if self.lm_head is None else self.lm_head(self.norm(x))

    @torch.no_grad()
    def load(self, tensors):
        for name in ("embedding", "norm", "lm_head"):
            if (module := getattr(self, name)) is not None:
                module.weight.copy_(tensors[f"{name}.weight"])
        for number, layer in self.layers.items():
            layer.load(lambda name, number=number: tensors[f"layers.{number}.{name}.weight"])


def _rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin
