"""`parallel.shard=full`: FSDP2 inside each stage."""

import math

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from model.ops.nf4 import stored_dtype
from model.parameters import StoredTensor
from model.stage import Stage
from parallel.mesh import Mesh
from parallel.weights.shard import Shard, Weights


class FullyShardedWeights(Weights):
    """Weights are gathered for each pass, and gradients scattered after each micro-batch."""

    def __init__(
        self, stages: dict[int, Stage], mesh: Mesh, dtype: torch.dtype, units: frozenset[str]
    ) -> None:
        # FSDP cannot share a parameter between units, so each use of a shared one has a copy.
        first: dict[str, Shard] = {}
        self._copies: list[tuple[Shard, Shard]] = []
        for stage in (stage for stage in stages.values() if stage.stored):
            for frozen in (each for each in stage.stored if not each.spec.spread.trains):
                empty = torch.empty(
                    frozen.shape, dtype=stored_dtype(frozen.spec, dtype), device="meta"
                )
                stage.attach(frozen.spec.path, torch.nn.Parameter(empty, requires_grad=False))
            _wrap(stage, mesh, dtype, units)
            stage.to_empty(device=mesh.device)
            for stored in stage.stored:
                shard = _shard(stage, stored, mesh)
                if (original := first.setdefault(stored.spec.name, shard)) is not shard:
                    self._copies.append((original, shard))
        self.shards = list(first.values())

    def zero_gradients(self) -> None:
        for shard in [*self.shards, *(copy for _, copy in self._copies)]:
            shard.grad.zero_()

    def stage_finished(self, stage: int) -> None:
        """Each backward pass has reduced its own gradients."""

    def finish_reduction(self) -> None:
        for original, copy in self._copies:
            original.grad.add_(copy.grad)

    def start_all_gather(self, frozen_too: bool = False) -> None:
        for original, copy in self._copies:
            copy.master.copy_(original.master)

    def wait_for_all_gather(self) -> None:
        """Each pass gathers its own weights."""


def _wrap(stage: Stage, mesh: Mesh, dtype: torch.dtype, units: frozenset[str]) -> None:
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    # Experts are sharded over other ranks than the rest, so they are always units of their own.
    experts = {each.spec.path.rsplit(".", 2)[0] for each in stage.stored if each.spec.expert}
    inner_first = [pair for pair in stage.named_modules() if pair[0] in units | experts][::-1]
    for name, module in [*inner_first, ("", stage)]:
        over = DeviceMesh.from_group(mesh["edp" if name in experts else "dp_cp"], mesh.device.type)
        fully_shard(module, mesh=over, mp_policy=policy, reshard_after_forward=True)
        assert isinstance(module, FSDPModule)
        # The loss is already divided by the tokens of all ranks: sum, don't average.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)


def _shard(stage: Stage, stored: StoredTensor, mesh: Mesh) -> Shard:
    parameter = stage.get_parameter(stored.spec.path)
    _flat(parameter).zero_()  # nothing else initializes the padding rows
    grad = _flat(parameter).new_empty(0)
    if parameter.requires_grad:
        parameter.grad = torch.zeros_like(parameter)  # FSDP adds to a gradient that is there
        grad = _flat(parameter.grad)
    group = mesh[stored.spec.spread.data_axis]
    rows = math.ceil(stored.shape[0] / group.size())
    start = group.rank() * rows * math.prod(stored.shape[1:])
    return Shard(_flat(parameter), grad, stored.spec, stored.boxes, start)


def _flat(tensor: Tensor) -> Tensor:
    sharded = tensor.detach()
    assert isinstance(sharded, DTensor)
    return sharded.to_local().view(-1)
