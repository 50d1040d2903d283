"""Makes a CPU rank take CUDA's branches, with real values. See docs/development."""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch

from parallel.device.cpu import Cpu
from parallel.device.cuda import Cuda
from tests.cuda_on_cpu.operators import Operators
from tests.cuda_on_cpu.streams import LateStreams

HOPPER, BLACKWELL = (9, 0), (10, 0)


class _CpuWithCudaKernels(Cpu):
    kernels = Cuda.kernels


class _TorchWith:
    def __init__(self, **changed):
        vars(self).update(changed)

    def __getattr__(self, name):
        return getattr(torch, name)


@contextmanager
def cuda_branches(half=torch.bfloat16, capability=HOPPER):
    """Yields the number of calls of each stand-in. Only engines change, so `WholeModel` stays the
    portable reference. With `half=torch.float32`, fp32 takes bf16's branches, where faults show
    far above the rounding.
    """
    calls = Counter()

    def compile_nothing(formula, **options):
        def uncompiled(*arguments, **named):
            calls["compiled"] += 1
            return formula(*arguments, **named)

        return uncompiled

    with ExitStack() as stack:
        enter = stack.enter_context
        enter(patch("parallel.engine.platform_of", _CpuWithCudaKernels))
        enter(patch("torch.cuda.get_device_capability", return_value=capability))
        enter(patch("torch.compile", compile_nothing))
        for name, module in list(sys.modules.items()):
            if name.startswith("parallel.device.cuda") and hasattr(module, "torch"):
                enter(patch.object(module, "torch", _TorchWith(bfloat16=half)))
        enter(Operators(calls, half, capability).installed())
        enter(LateStreams(calls).installed())
        yield calls
