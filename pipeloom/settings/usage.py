"""The `--help` of the commands that take overrides."""

import json
from importlib.resources import files

from conf.limits import walk
from conf.schema import Config

GROUPS = ("experiment", "model", "optim", "parallel")

_RESUME = """\
usage: pipeloom resume RUN [KEY=VALUE]... [OPTION]...

{summary}. For example:
  pipeloom resume outputs/demo parallel.pp=2 train.steps=200

RUN is a run's folder or one of its checkpoints. With run.dir=NEW it is branched, and left as it is.

Options
  --config-dir DIR    Also look in DIR, for example for DIR/experiment/mine.yaml
  --cfg job           Print the config and stop

`pipeloom train --help` lists the keys."""

_USAGE = """\
usage: pipeloom {command} {run}[+experiment=NAME] [GROUP=NAME]... [KEY=VALUE]... [OPTION]...

{summary}. For example:
{example}  pipeloom {command} +experiment=llama_pp4 parallel.pp=2 parallel.layout='Et*4|t*4L'

Options
{options}  --config-dir DIR    Also look in DIR, for example for DIR/experiment/mine.yaml
  --config-name NAME  Start from DIR/NAME.yaml, such as a run's config.yaml
  --config-path DIR   The same as --config-dir DIR --config-name config
  --cfg job           Print the composed config and stop

Groups
{groups}

Keys, with their defaults (--KEY=VALUE works too)
{keys}"""

_OWN_OPTIONS = {
    "train": "  -m, --multirun      One run for each combination, as in optim.lr=1e-3,3e-3\n",
    "preview": "  --rows N            How many rows to show (default: 3)\n",
    "plan": "  --json              Print the plan as JSON\n"
    "  --timeline FILE     Draw the schedule as an SVG\n",
}


def usage(command: str, summary: str) -> str:
    if command == "resume":
        return _RESUME.format(summary=summary)
    of_a_run = "  pipeloom eval outputs/demo   (a run or its checkpoint, with its own settings)\n"
    groups = [f"  {group:<12}{', '.join(group_options(group))}" for group in GROUPS]
    keys = []
    for key, default, field in walk(Config()):
        shown = default if isinstance(default, str) else json.dumps(default, separators=(",", ":"))
        about = field.metadata["about"]
        if choices := field.metadata.get("choices"):
            about += f" ({' | '.join(choices)})"
        keys.append(f"  {f'{key}={shown}':<37}{about}")
    return _USAGE.format(
        command=command,
        run="[RUN] " if command == "eval" else "",
        example=of_a_run if command == "eval" else "",
        summary=summary,
        options=_OWN_OPTIONS.get(command, ""),
        groups="\n".join(groups),
        keys="\n".join(keys),
    )


def group_options(group: str) -> list[str]:
    names = (path.name for path in (files("conf") / group).iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))
