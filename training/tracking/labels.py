"""What names a run in W&B: our keys, W&B's variables, and the rules that W&B has for both."""

import netrc
import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from conf.errors import UserError
from conf.messages import Notify, shown
from conf.schema import Config, WandbConfig

_RUN_ID = "WANDB_RUN_ID"
_TRIAL = (_RUN_ID, "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH")  # as `wandb agent` sets them


class _Rule(NamedTuple):
    longest: int | None = None
    forbidden: str = ""


# W&B's client enforces these rules, even offline.
_PROJECT, _TAG, _ID = _Rule(128, "/\\#?%:"), _Rule(64), _Rule(forbidden=":;,#?/'")
# Only W&B's server enforces these.
_ENTITY, _SERVER_TEXT, _JOB_TYPE = _Rule(forbidden="/"), _Rule(128), _Rule(64)


def new_run_id() -> str:
    """WANDB_RUN_ID if it is valid, or else a random id. A bad id would be saved with the run."""
    asked = os.environ.get(_RUN_ID)
    return asked if asked and not _problem(asked, _ID) else secrets.token_hex(6)


def kept_id_notice(run_id: str) -> str | None:
    if (asked := os.environ.get(_RUN_ID) or run_id) == run_id:
        return None
    notice = f"{_RUN_ID}={shown(asked)} is not used: a resumed run keeps its id, {shown(run_id)}."
    if os.environ.get("WANDB_SWEEP_ID"):
        notice += " So this is no trial of the sweep: leave run.dir unset, for a new folder each."
    return notice


def drop_run_id(config: Config, notify: Notify) -> None:
    """Unset WANDB_RUN_ID, or all jobs of a multirun would write to one W&B run."""
    if os.environ.get(_RUN_ID):
        if wandb_mode(config.wandb) != "disabled":
            notify(f"{_RUN_ID} is not used: each job of a multirun is a W&B run of its own.")
        for name in _TRIAL:
            os.environ.pop(name, None)


def wandb_mode(config: WandbConfig) -> str:
    """`auto` follows W&B's own variable, where that is set."""
    if config.mode != "auto":
        return config.mode
    asked = os.environ.get("WANDB_MODE", "").lower()
    return asked if asked in ("online", "offline", "disabled") else "auto"


def run_labels(config: WandbConfig, run_dir: Path) -> dict[str, object]:
    """The labels for wandb.init. A key at its default defers to W&B's environment variable."""
    project = config.project
    if project == WandbConfig().project:
        project = os.environ.get("WANDB_PROJECT") or project
    return {
        "project": project,
        "entity": config.entity,
        "name": config.name or os.environ.get("WANDB_NAME") or shown(run_dir.name)[:128],
        "group": config.group,
        "tags": config.tags or None,
    }


def wandb_environment(run_id: str, mode: str) -> dict[str, str]:
    """The W&B process's environment. Empty WANDB_ variables are dropped, as W&B refuses them."""
    dropped = ["WANDB_SERVICE"]  # so that the process starts and owns its own W&B service
    if kept_id_notice(run_id):
        dropped += _TRIAL
    kept = {
        name: value
        for name, value in os.environ.items()
        if name not in dropped and (value or not name.startswith("WANDB_"))
    }
    # In a sweep, W&B reads the id from the variable alone.
    ours = {_RUN_ID: run_id, "WANDB_SILENT": "true"}
    if mode != "auto":
        ours["WANDB_MODE"] = mode
    return {"WANDB_ERROR_REPORTING": "false", **kept, **ours}


def check_labels(config: Config) -> None:
    """Check the labels before launch. W&B would refuse them only once the job is training."""
    if (mode := wandb_mode(config.wandb)) == "disabled":
        return
    for name, value, rule in _given(config.wandb, online=mode != "offline" and _is_logged_in()):
        if problem := _problem(value, rule):
            advice = f"Change {name}, or set wandb.mode=disabled."
            if rule in (_PROJECT, _ENTITY) and "/" in value:
                team = "WANDB_ENTITY" if name.isupper() else "wandb.entity"
                project = "WANDB_PROJECT" if name.isupper() else "wandb.project"
                advice = f"Give the team and the project apart: {team}=TEAM {project}=PROJECT."
            raise UserError(f"W&B refuses '{shown(value)}' in {name}: it {problem}\n{advice}")


def _given(config: WandbConfig, online: bool) -> Iterator[tuple[str, str, _Rule]]:
    def variable(name: str) -> str:
        return os.environ.get(name, "")

    yield from (("wandb.tags", str(tag), _TAG) for tag in config.tags)
    if tags := variable("WANDB_TAGS"):  # the client checks a variable even where a key overrides it
        yield from (("WANDB_TAGS", tag, _TAG) for tag in tags.split(","))
    labels = [
        ("wandb.project", config.project, _PROJECT),
        ("WANDB_PROJECT", variable("WANDB_PROJECT"), _PROJECT),
        (_RUN_ID, variable(_RUN_ID), _ID),
        ("wandb.name", config.name, _Rule()),
        ("wandb.entity", config.entity, _ENTITY if online else _Rule()),
        ("wandb.group", config.group, _SERVER_TEXT if online else _Rule()),
    ]
    if online:
        labels += [
            (_RUN_ID, variable(_RUN_ID), _SERVER_TEXT),
            ("WANDB_ENTITY", config.entity or variable("WANDB_ENTITY"), _ENTITY),
            ("WANDB_RUN_GROUP", config.group or variable("WANDB_RUN_GROUP"), _SERVER_TEXT),
            ("WANDB_JOB_TYPE", variable("WANDB_JOB_TYPE"), _JOB_TYPE),
        ]
    yield from ((name, value, rule) for name, value, rule in labels if value)


def _problem(value: str, rule: _Rule) -> str | None:
    if not value:
        return "is empty"
    if rule.longest and len(value) > rule.longest:
        return f"has {len(value)} characters, and the limit is {rule.longest}"
    if set(value) & set(rule.forbidden):
        return f"may have none of {' '.join(rule.forbidden)}"
    if rule == _ID and value != value.strip():
        return "starts or ends with a space"
    if value != value.encode(errors="replace").decode():
        return "is not UTF-8"
    return None


def _is_logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    with suppress(OSError, ValueError, netrc.NetrcParseError):
        host = urlsplit(os.environ.get("WANDB_BASE_URL") or "https://api.wandb.ai").netloc
        return host in netrc.netrc(os.environ.get("NETRC") or Path.home() / ".netrc").hosts
    return False
