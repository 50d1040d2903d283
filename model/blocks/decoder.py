"""The `t` block: a Llama decoder layer. Hidden states are [tokens, hidden]."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from model.blocks.attention import Attention
from model.context import Context
from model.microbatch import Microbatch
from model.ops.kernels import Kernels
from model.ops.kernels.eager import scale_slopes, swiglu_slopes
from model.ops.linear import Linear, Remake
from model.ops.norm import RMSNorm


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
        norm = self.input_layernorm
        normed, residual = norm.branch(x)
        x = self.self_attn(normed, (norm.function(), x), batch, residual)
        norm = self.post_attention_layernorm
        normed, residual = norm.branch(x)
        output: Tensor = self.mlp(normed, (norm.function(), x), residual)
        return output


class MLP(nn.Module):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self.kernels = context.kernels
        # Recompute needs the input itself, and a compiled backward is one pass anyway.
        self.saves_slopes = context.recompute == "none" and not context.kernels.compiled
        self.gate_up_proj = Linear(context, "column")
        self.down_proj = Linear(context, "row")

    def forward(self, x: Tensor, remake: Remake, residual: Tensor | None = None) -> Tensor:
        gate_up = self.gate_up_proj(x, remake)
        activated = self._activate(gate_up)
        output: Tensor = self.down_proj(activated, (self._activate, gate_up), residual)
        return output

    def _activate(self, gate_up: Tensor) -> Tensor:
        if self.saves_slopes and gate_up.requires_grad:
            output: Tensor = _SwiGLUBySlopes.apply(gate_up)
        else:
            output = _SwiGLU.apply(gate_up, self.kernels)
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


class _SwiGLUBySlopes(torch.autograd.Function):
    """Saves its derivatives, which are as large as its input, and so computes silu only once."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        slopes = swiglu_slopes(gate_up)
        ctx.save_for_backward(slopes)
        return slopes.select(1, 1) * gate_up.chunk(2, dim=-1)[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return scale_slopes(grad, *ctx.saved_tensors)
