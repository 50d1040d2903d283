"""What all blocks of a rank share."""

from dataclasses import dataclass, field

import torch

from model.architecture import Architecture
from model.balance import Balance
from model.ops.fp8 import Fp8Products
from model.ops.groups import ExchangeGroup, TensorGroup
from model.ops.kernels import Kernels
from model.ops.kernels.products import Products
from model.ops.weight_gradients import WeightGradients
from model.tuning import Tuning


@dataclass(frozen=True)
class Context:
    architecture: Architecture
    recompute: str = "none"
    tp: TensorGroup = field(default_factory=TensorGroup)
    kernels: Kernels = field(default_factory=Kernels)
    weight_gradients: WeightGradients = field(default_factory=WeightGradients)
    ep: ExchangeGroup = field(default_factory=ExchangeGroup)
    cp: ExchangeGroup = field(default_factory=ExchangeGroup)
    balance: Balance = field(default_factory=Balance)
    fp8: Fp8Products | None = None
    tuning: Tuning = field(default_factory=Tuning)
    sum_dtype: torch.dtype = torch.float64  # for sums over a document
    frees_weights: bool = False  # after each call of their module, as FSDP does

    @property
    def products(self) -> Products:
        """The matrix products for decoder layers, which are in fp8 if that is on."""
        return self.fp8 or self.kernels
