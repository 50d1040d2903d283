"""Copies a growing metrics.jsonl to W&B. A program of its own, started by wandb_link.py."""

import json
import math
import os
import queue
import sys
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any, BinaryIO

Message = dict[str, Any]

_POLL_S = 0.5
_PROBE_LIMIT_S = 5.0
_INIT_LIMIT_S = 20.0
_FINISH_LIMIT_S = 15.0
_CHECK_EVERY_S = 60.0  # well above the 15 s in which W&B flushes its local log


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # nothing that W&B prints may pass for an answer

    def answer(**message: str | None) -> None:
        print(json.dumps(message), file=answers, flush=True)

    orders: queue.Queue[Message] = queue.Queue()
    threading.Thread(target=_read_orders, args=(orders,), daemon=True).start()
    try:
        _copy_run(orders, answer)
    except Exception as error:
        answer(error=str(error) or type(error).__name__)
        os._exit(1)
    os._exit(0)


def _read_orders(orders: queue.Queue[Message]) -> None:
    """The input closes when the trainer dies, however it dies. W&B's service then follows us."""
    try:
        for line in sys.stdin:
            orders.put(json.loads(line))
    finally:
        os._exit(1)


def _copy_run(orders: queue.Queue[Message], answer: Callable[..., None]) -> None:
    job = orders.get()
    run_dir = Path(job["run_dir"])
    run = _start_run(job, run_dir / "wandb")
    answer(url=None if run.offline else run.url)

    # A killed run may have checkpointed steps that never reached W&B. Those are sent again.
    mark = run_dir / "wandb" / f"{run.id}.logged"
    known = _read_mark(mark) if run.offline else int(run.summary.get("step", 0))
    logged = flushed = min(known, job["last_step"])
    if run.offline:
        mark.write_text(str(flushed))
    checked = time.monotonic()
    with (run_dir / "metrics.jsonl").open("rb") as metrics:
        for end in _until_end(orders):
            for row in _new_rows(metrics):
                if row["step"] > logged:
                    run.log(row)
                    logged = row["step"]
            if not end and time.monotonic() - checked > _CHECK_EVERY_S:
                mark.write_text(str(flushed))
                flushed, checked = logged, time.monotonic()
                if not run.offline and (trouble := _probe(run.settings.base_url)):
                    answer(trouble=trouble)

    run.summary.update(end["summary"])
    try:
        run.finish(exit_code=int(end["failed"]))
    except TimeoutError:
        answer(trouble=f"the upload did not end within {_FINISH_LIMIT_S:.0f} s")
    mark.write_text(str(logged))
    sys.modules["wandb"].teardown()


def _start_run(job: Message, folder: Path) -> Any:
    folder.mkdir(exist_ok=True)
    # The layout table is staged with the run, so that any machine can sync it later.
    os.environ.setdefault("WANDB_DATA_DIR", str(folder))
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ["WANDB_SILENT"] = "true"
    os.environ.pop("WANDB_SERVICE", None)  # a service of our own, which ends when we do
    if job["mode"] != "auto":
        os.environ["WANDB_MODE"] = job["mode"]
    import wandb

    defaults = wandb.setup().settings
    online = defaults.mode == "online" and wandb.login(prompt=False, verify=False)
    if job["mode"] == "online" and not online:
        raise ConnectionError("not logged in: run `wandb login` or set WANDB_API_KEY")
    if online and (trouble := _probe(defaults.base_url)):
        raise ConnectionError(trouble)
    run = wandb.init(
        **job["init"],
        dir=folder.parent,
        mode="online" if online else "offline",
        resume="allow" if online else None,
        settings=wandb.Settings(
            console="off",
            init_timeout=_INIT_LIMIT_S,
            finish_timeout=_FINISH_LIMIT_S if online else 0,
            finish_timeout_raises=True,
            disable_code=True,
            x_disable_meta=True,  # it would describe this process, not the trainer
            x_save_requirements=False,
            x_stats_pid=job["trainer_pid"],
        ),
    )
    # W&B drops a row whose own step goes backwards, as it does after a resume. This one may.
    run.define_metric("*", step_metric="step")
    if layout := job["layout"]:
        rows = [list(row.values()) for row in layout]
        table = wandb.Table(columns=list(layout[0]), data=rows, allow_mixed_types=True)
        run.log({"layout": table}, commit=False)
    return run


def _probe(url: str) -> str | None:
    """Why the server is of no use now, if it is not. W&B itself would retry in silence."""
    try:
        urllib.request.urlopen(url, timeout=_PROBE_LIMIT_S).close()
    except urllib.error.HTTPError as error:
        return f"its server answers with status {error.code}" if error.code >= 500 else None
    except (OSError, HTTPException) as error:
        return f"its server cannot be reached: {getattr(error, 'reason', error)}"
    return None


def _until_end(orders: queue.Queue[Message]) -> Iterator[Message]:
    """Yield an empty message at intervals, and last the one that ends the run."""
    end: Message = {}
    while not end:
        with suppress(queue.Empty):
            end = orders.get(timeout=_POLL_S)
        yield end


def _new_rows(metrics: BinaryIO) -> Iterator[Message]:
    while (line := metrics.readline()).endswith(b"\n"):
        row = json.loads(line)
        yield {name: math.nan if value is None else value for name, value in row.items()}
    metrics.seek(-len(line), os.SEEK_CUR)  # a line still being written is read again


def _read_mark(path: Path) -> int:
    """The last step that is known to be in one of this run's local W&B logs."""
    try:
        return int(path.read_text())
    except (OSError, ValueError):
        return 0


if __name__ == "__main__":
    main()
