"""Reports `hydra.*` settings, which have no effect because Hydra only composes the config here."""

import re
from pathlib import Path
from typing import Any

from conf.errors import UserError
from conf.limits import flatten
from conf.messages import shown, some, to_stderr
from pipeloom.settings.commands import shell_line

_HYDRAS = re.compile(r"(^|[ @])/?hydra($|[./@])")
_TRUE_ANYWAY = {"hydra.job.chdir": False, "hydra.output_subdir": None, "hydra.mode": "RUN"}
_SWEPT = "hydra.sweeper.params."
_CAUSE = "has no effect: Pipeloom makes its own folders and starts its own ranks"


def check_override(key: str) -> None:
    if _HYDRAS.search(key):
        sweeps = key.startswith(("hydra.sweeper", "hydra/sweeper", "hydra.mode"))
        way_out = "Use --multirun and KEY=A,B." if sweeps else "Use run.dir and launch.*."
        raise UserError(f"{key} {_CAUSE}\n{way_out}")


def check_file(values: dict[str, Any], package: str, path: Path) -> None:
    """`values` are the file's, and `package` is the key under which they go."""
    flat = flatten(values, f"{package}." if package else "")
    keys = [
        key
        for key, value in flat.items()
        if _HYDRAS.match(key) and (key, value) not in _TRUE_ANYWAY.items()
    ]
    defaults = values.get("defaults")
    for entry in defaults if isinstance(defaults, list) else []:
        names = map(str, entry if isinstance(entry, dict) else [entry])
        keys += [name.split()[-1] for name in names if _HYDRAS.search(name)]
    if swept := [f"{key.removeprefix(_SWEPT)}={flat[key]}" for key in keys if _SWEPT in key]:
        raise UserError(
            f"hydra.sweeper.params in {shown(path)} has no effect: sweeps go on the command line\n"
            f"Remove the hydra block, and add: {shell_line(['--multirun', *swept])}"
        )
    if sweeping := [key for key in keys if re.search("sweeper|launcher|mode", key)]:
        raise UserError(
            f"{shown(sweeping[0])} in {shown(path)} {_CAUSE}\n"
            "Remove it; use launch.* and --multirun."
        )
    if keys:  # only a notice: these keys are common and don't change the result
        to_stderr(f"{some(keys)} in {shown(path)} {_CAUSE}. See run.dir.")
