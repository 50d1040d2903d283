"""What names a run in W&B."""

import secrets

from conf.errors import UserError
from conf.schema import Config


def new_run_id() -> str:
    return secrets.token_hex(6)


def check_labels(config: Config) -> None:
    """Before launch: W&B would refuse these only later, and the job would have no run."""
    if "/" in config.wandb.project:
        raise UserError("wandb.project has a slash\nGive the team as wandb.entity.")
