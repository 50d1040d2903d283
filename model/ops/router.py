"""Top-k routing in fp32, with the losses that keep it balanced."""

from typing import Any

import torch
from torch import Tensor, nn

from model.microbatch import Microbatch
from model.ops.context import Context
from model.ops.kernels.products import project
from model.ops.kernels.routing import Rule, TokenPlace
from model.routing import Usage


class RouterModule(nn.Module):
    weight: nn.Parameter
    bias: nn.Parameter | None
    e_score_correction_bias: Tensor
    name: str  # the same under every layout; the stage sets it

    def __init__(self, rule: Rule, context: Context, logit_scale: float = 1.0) -> None:
        super().__init__()
        self.rule, self.context, self.logit_scale = rule, context, logit_scale
        self.register_parameter("bias", None)

    def forward(self, x: Tensor, batch: Microbatch) -> tuple[Tensor, Tensor]:
        """For this tp rank's tokens, [tokens, top_k] weights and the experts that they are for."""
        routes: tuple[Tensor, Tensor] = _Route.apply(x, self.weight, self.bias, self, batch)
        return routes

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return self.context.kernels.choose_experts(logits, self.e_score_correction_bias, self.rule)

    def decide(self, logits: Tensor, batch: Microbatch) -> tuple[Tensor, Tensor | None]:
        """The choices and, in training, how often each sample's tokens favour each expert."""
        context, routing = self.context, batch.routing
        biased, picks = self.choose(logits)
        if not routing.trains:
            return picks[0], None
        real, place = self.own_tokens(batch)
        if routing.observer:
            picks = routing.observer(self.name, routing.first_token + place.tokens, biased, picks)
        usage = Usage(*context.kernels.sum_by_sample(logits, picks, real, self.rule, place))
        context.cp.sum(context.tp.sum(usage.favoured))
        routing.tally.add(self.name, batch.depth, usage)
        return picks[0], usage.favoured

    def own_tokens(self, batch: Microbatch) -> tuple[Tensor, TokenPlace]:
        """Which of this tp rank's tokens are no padding, and where they lie in the micro-batch."""
        own, routing = self.context.tp.own, batch.routing
        place = TokenPlace(own(routing.places), batch.samples, batch.seq_len)
        return own(routing.real[batch.depth]), place


class _Route(torch.autograd.Function):
    """Backward adds the gradients of the router's losses, whichever stage has the objective."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        router: RouterModule,
        batch: Microbatch,
    ) -> tuple[Tensor, Tensor]:
        kernels = router.context.kernels
        logits = kernels.project_in_fp32(x, weight)
        logits = logits if router.logit_scale == 1 else logits.mul_(router.logit_scale)
        logits = logits if bias is None else logits.add_(bias)
        choices, ctx.favoured = batch.routing.once(router, lambda: router.decide(logits, batch))
        ctx.weight, ctx.router, ctx.batch, ctx.choices = weight, router, batch, choices
        ctx.save_for_backward(x, logits)
        ctx.set_materialize_grads(False)
        return kernels.routing_weights(logits, choices, router.rule), choices.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        router: RouterModule = ctx.router
        batch: Microbatch = ctx.batch
        context, routing, balance = router.context, batch.routing, router.context.balance
        x, logits = (saved.detach() for saved in ctx.saved_tensors)
        real, place = router.own_tokens(batch)
        step_tokens = routing.tally.real_tokens()[batch.depth]
        tensors = grad, logits, ctx.choices, ctx.favoured, real, step_tokens
        grad = context.kernels.router_backward(
            *tensors, router.rule, balance.balance_weight, balance.z_weight, place, x.dtype
        )
        weight_grad = None
        bias_grad = grad.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        grad = grad if router.logit_scale == 1 else grad.mul_(router.logit_scale)
        if ctx.needs_input_grad[1]:
            weight_grad = context.weight_gradients.add(
                ctx.weight, lambda total: context.kernels.add_product(total, grad, x)
            )
        return project(grad, ctx.weight.T), weight_grad, bias_grad, None, None
