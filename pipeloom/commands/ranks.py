"""What the commands that start ranks share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from conf.errors import UserError


@contextmanager
def errors_shown_once() -> Iterator[None]:
    """Under torchrun or srun every rank reads the settings, and finds the same mistake."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # we explain lost peers ourselves
    try:
        yield
    except UserError as error:
        if "RANK" not in os.environ and os.environ.get("SLURM_STEP_NUM_TASKS", "1") == "1":
            raise
        from training.launch.failure import outer_failures

        with outer_failures() as failures:
            failures.exit_with(str(error), 2)
