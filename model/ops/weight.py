"""One kind of weight for dense layers and for experts: a matrix, with its bias and LoRA adapter."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from model.ops.context import Context
from model.ops.kernels.products import Groups, Products
from model.ops.weight_gradients import gradient_buffer


class WeightModule(nn.Module):
    """Holds the parameters, which the stage attaches. Experts' are stacked by rows."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    lora_a: nn.Parameter | None
    lora_b: nn.Parameter | None

    def __init__(self, context: Context, allows_fp8: bool = True) -> None:
        super().__init__()
        for name in ("bias", "lora_a", "lora_b"):
            self.register_parameter(name, None)
        self.context = context
        self.products = context.products if allows_fp8 else context.kernels
        # Several logical matrices share one product. These are the adapted ones' output columns.
        self.adapted_columns: list[slice] = []


class Adapter(NamedTuple):
    """LoRA: adds scale · x Aᵀ Bᵀ. Each adapted matrix has its own rows in A and in B."""

    a: Tensor
    b: Tensor
    columns: list[slice]
    scale: float

    def each(self, thin: Tensor, b: Tensor) -> list[tuple[slice, Tensor, Tensor]]:
        """For each adapted matrix: its output columns, its share of x Aᵀ, and its rows of `b`."""
        rows = b.split_with_sizes([own.stop - own.start for own in self.columns], dim=-2)
        return list(zip(self.columns, thin.chunk(len(rows), dim=1), rows, strict=True))


class Weight:
    """The arithmetic of x · matrixᵀ + bias + adapter, for an autograd function to call.

    With `groups`, each group of rows takes its own expert's weight. Make one for each forward pass
    and keep it for backward, as FSDP swaps the module's parameters in between. `thin` is x Aᵀ.
    """

    def __init__(self, module: WeightModule, groups: Groups | None = None) -> None:
        self.matrix, self.bias, a, b = module.weight, module.bias, module.lora_a, module.lora_b
        self.parameters = self.matrix, self.bias, a, b
        self._context, self._products, self._groups = module.context, module.products, groups
        self._adapter = None
        if a is not None and b is not None:
            scale = module.context.tuning.scale
            self._adapter = Adapter(a, b, module.adapted_columns, scale)

    @property
    def has_adapter(self) -> bool:
        return self._adapter is not None

    @property
    def needs_input(self) -> bool:
        """Whether `backward_weight` reads the input."""
        return self.has_adapter or self.matrix.requires_grad

    def forward(
        self,
        x: Tensor,
        out: Tensor | None = None,
        addend: Tensor | None = None,
        bias_scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and `thin`. A dense layer passes its bias as the `addend`, or adds it later.

        Each row's share of its expert's bias is in `bias_scales`, [rows, 1], and is otherwise 1.
        """
        output, thin = self._project(self._products, x, self._values(x.dtype), addend, out), None
        if adapter := self._adapter:
            thin = self._project(self._context.kernels, x, self._view(adapter.a))
            for columns, own, b in adapter.each(thin, self._view(adapter.b)):
                self._add_thin(output[:, columns], own, b, adapter.scale)
        if self._groups and self.bias is not None:
            shares = self._groups.one_hot(x, bias_scales)
            output.addmm_(shares, self.bias.view(shares.shape[1], -1))
        return output, thin

    def backward_input(
        self, grad: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of the input and of `thin`."""
        x_grad = self._project(self._products, grad, self._values(grad.dtype).mT, out=out)
        thin_grad = self.backward_thin(grad)
        if self._adapter and thin_grad is not None:
            self._add_thin(x_grad, thin_grad, self._view(self._adapter.a).mT)
        return x_grad, thin_grad

    def backward_thin(self, grad: Tensor) -> Tensor | None:
        if not (adapter := self._adapter):
            return None
        thin_grad = grad.new_zeros(len(grad), self._view(adapter.a).shape[-2])
        for columns, own, b in adapter.each(thin_grad, self._view(adapter.b)):
            self._add_thin(own, grad[:, columns], b.mT, adapter.scale)
        return thin_grad

    def backward_bias_scales(self, grad: Tensor) -> Tensor | None:
        """The gradient of `bias_scales`, as [rows], if there is a bias."""
        if not self._groups or self.bias is None:
            return None
        slopes = self._context.kernels.project_in_fp32(grad, self.bias.view(-1, grad.shape[1]))
        return slopes.gather(1, self._groups.of_rows(len(grad))[:, None])[:, 0]

    def backward_weight(
        self,
        grad: Callable[[], Tensor],
        x: Callable[[], Tensor],
        thin: Tensor | None,
        thin_grad: Tensor | None,
        prefetch: Callable[[], None] = lambda: None,
        own_grad: Tensor | None = None,
        bias_scales: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        """Add to the gradients of `parameters`, and return what autograd should see for each.

        The matrix's may be deferred, so `grad` and `x` are made on demand. The others never are,
        as that would hold large tensors for little work. If sequence parallelism has gathered
        `grad`, `own_grad` is this rank's rows of it, to which it added the bias.
        """
        matrix_grad = bias_grad = a_grad = b_grad = None
        if self.bias is not None and self.bias.requires_grad:
            bias_grad = self._sum_rows(grad() if own_grad is None else own_grad, bias_scales)
        if adapter := self._adapter:
            assert thin is not None and thin_grad is not None
            (a_total, a_grad), (b_total, b_grad) = map(gradient_buffer, (adapter.a, adapter.b))
            self._add_thin_grad(self._view(a_total), thin_grad, x())
            rows = grad()
            for columns, own, total in adapter.each(thin * adapter.scale, self._view(b_total)):
                self._add_thin_grad(total, rows[:, columns], own)
        if self.matrix.requires_grad:
            matrix_grad = self._context.weight_gradients.add(
                self.matrix, lambda total: self._add_grad(self._view(total), grad(), x()), prefetch
            )
        return matrix_grad, bias_grad, a_grad, b_grad

    def _values(self, dtype: torch.dtype) -> Tensor:
        """The matrix. If it is quantized, these values live for one product."""
        if self.matrix.is_floating_point():
            return self._view(self.matrix)
        return self._view(self._context.kernels.dequantize(self.matrix, dtype))

    # Below is all that differs between one matrix and one for each expert.

    def _view(self, stored: Tensor) -> Tensor:
        """[outputs, inputs], or with groups [experts, outputs, inputs]."""
        return stored.view(len(self._groups.ends), -1, stored.shape[1]) if self._groups else stored

    def _project(
        self,
        products: Products,
        x: Tensor,
        matrix: Tensor,
        addend: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        if self._groups:
            return products.project_groups(x, matrix, self._groups)
        return products.project(x, matrix, addend, out)

    def _add_grad(self, total: Tensor, grad: Tensor, x: Tensor) -> None:
        if self._groups:
            self._products.add_group_products(total, grad, x, self._groups)
        else:
            self._products.add_product(total, grad, x)

    def _add_thin(self, total: Tensor, x: Tensor, factor: Tensor, scale: float = 1) -> None:
        """total += scale · x · factorᵀ. An adapter's products are never in fp8."""
        kernels, groups = self._context.kernels, self._groups
        if not groups:
            total.addmm_(x, factor.T, alpha=scale)
        elif kernels.multiplies_groups(x.dtype, *factor.shape[1:]):
            total.add_(kernels.project_groups(x, factor, groups), alpha=scale)
        else:
            for own, rows, matrix in zip(*map(groups.split, (total, x)), factor.mT, strict=True):
                own.addmm_(rows, matrix, alpha=scale)

    def _add_thin_grad(self, total: Tensor, grad: Tensor, x: Tensor) -> None:
        if self._groups:
            self._context.kernels.add_group_products(total, grad, x, self._groups)
        else:
            self._context.kernels.add_thin_product(total, grad, x)

    def _sum_rows(self, grad: Tensor, scales: Tensor | None) -> Tensor:
        if not self._groups:
            return grad.sum(0, dtype=torch.float32)
        sums = grad.new_zeros(len(self._groups.ends), grad.shape[1], dtype=torch.float32)
        # A product, since index_add would need the rows in fp32, and adds in no fixed order.
        self._context.kernels.add_thin_product(sums, self._groups.one_hot(grad, scales), grad)
        return sums.flatten()
