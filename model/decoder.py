"""The `t` block: a Llama decoder layer. Hidden states are [tokens, hidden]."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from model.attention import Attention
from model.context import Context
from model.kernels import Kernels
from model.linear import Linear, Remake
from model.microbatch import Microbatch
from model.norm import RMSNorm


class DecoderLayer(nn.Module):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self.recompute_all = context.recompute == "full"
        self.input_layernorm = RMSNorm(context)
        self.self_attn = Attention(context)
        self.post_attention_layernorm = RMSNorm(context)
        self.mlp = MLP(context)

    def forward(self, x: Tensor, batch: Microbatch) -> Tensor:
        if not (self.recompute_all and torch.is_grad_enabled()):
            return self._compute(x, batch)
        output: Tensor = checkpoint(
            self._compute, x, batch, use_reentrant=False, preserve_rng_state=False
        )
        return output

    def _compute(self, x: Tensor, batch: Microbatch) -> Tensor:
        norm = self.input_layernorm.function()
        x = x + self.self_attn(norm(x), (norm, x), batch)
        norm = self.post_attention_layernorm.function()
        output: Tensor = x + self.mlp(norm(x), (norm, x))
        return output


class MLP(nn.Module):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self.kernels = context.kernels
        self.gate_up_proj = Linear(context, "column")
        self.down_proj = Linear(context, "row")

    def forward(self, x: Tensor, remake: Remake) -> Tensor:
        gate_up = self.gate_up_proj(x, remake)
        output: Tensor = self.down_proj(self._activate(gate_up), (self._activate, gate_up))
        return output

    def _activate(self, gate_up: Tensor) -> Tensor:
        output: Tensor = _SwiGLU.apply(gate_up, self.kernels)
        return output


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, kernels: Kernels) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(gate_up)
        return kernels.swiglu(gate_up.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.kernels.swiglu_backward(grad, ctx.saved_tensors[0].detach()), None
