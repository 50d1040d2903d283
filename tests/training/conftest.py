import pytest

from tests.processes import Command
from tests.training.jobs import JOB, losses


@pytest.fixture(scope="session")
def job_losses(tmp_path_factory):
    """Those of jobs.JOB when it starts its own ranks, and nothing upsets it."""
    folder = tmp_path_factory.mktemp("job")
    finished = Command(["train", *JOB, "run.dir=.", "wandb.mode=disabled"], folder).finish()
    assert finished.status == 0, finished.output
    return losses(folder)
