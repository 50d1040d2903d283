"""Runs wandb_process.py beside the trainer, and stands between the two when W&B fails."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_PROGRAM = Path(__file__).with_name("wandb_process.py")
_LIMITS = {
    "probe_s": 5.0,  # for any answer from the server
    "start_s": 15.0,  # for an online run to start
    "finish_s": 15.0,  # for the last upload
    "check_every_s": 30.0,  # between probes of the server while training
    "exit_s": 45.0,  # for all that is left at the end, whatever is stuck
}


class WandbLink:
    """The process reads two JSON lines, the job and its end, and dies when its input closes.

    It answers with JSON lines: `{url}` once the run has started (null offline), `{trouble}` while
    it carries on, and `{error}` as it gives up.
    """

    def __init__(
        self, job: dict[str, Any], mode: str, folder: Path, notify: Callable[[str], None]
    ) -> None:
        self._job = job
        self._folder = folder
        self._notify = notify
        self._started = self._was_online = self._warned = False
        self._lock = threading.Lock()  # guards the three below
        self._process: subprocess.Popen[bytes] | None = None
        self._end: dict[str, Any] | None = None
        self._abandoned = False
        self._thread = threading.Thread(target=self._supervise, args=(mode,), daemon=True)
        self._thread.start()

    def finish(self, summary: dict[str, float], failed: bool) -> None:
        with self._lock:
            self._end = {"summary": summary, "failed": failed}
            self._send(self._end)
        self._thread.join(_LIMITS["exit_s"])
        if self._thread.is_alive():
            self._warn(f"no end after {_LIMITS['exit_s']:g} s", kept=False)
            with self._lock:
                self._abandoned = True
                if self._process:
                    self._process.kill()
            self._thread.join(1)

    def _supervise(self, mode: str) -> None:
        # The child inherits this mask, so that it outlasts a signal sent to the whole job.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1})
        # Each new process takes up metrics.jsonl where W&B's copy is known to be whole.
        error = self._attempt(mode)
        if error and self._started:  # W&B's service dies of a SIGTERM, as Slurm sends to all
            error = self._attempt(mode)
        if error and (error := self._attempt("offline", after=error)):
            self._warn(error, kept=False)

    def _attempt(self, mode: str, after: str | None = None) -> str | None:
        """Run the process to its end, and return why it failed, if it did."""
        try:
            with self._lock:
                if self._abandoned:
                    return None
                process = self._process = _start()
                self._send({**self._job, "mode": mode, "limits": _LIMITS})
                if self._end:
                    self._send(self._end)
        except OSError as failure:
            return str(failure)
        assert process.stdin and process.stdout
        error = None
        for line in process.stdout:
            message = json.loads(line)
            error = message.get("error")
            self._started |= "url" in message
            if (url := message.get("url")) and not self._was_online:
                self._was_online = True
                self._notify(f"W&B run: {_printable(url)}")
            # Only a run that has started can promise to keep the metrics.
            if trouble := message.get("trouble") or ("url" in message and after):
                self._warn(trouble, kept=True)
        process.wait()
        with self._lock, suppress(BrokenPipeError):
            self._process = None
            process.stdout.close()
            process.stdin.close()
        if process.returncode == 0:
            return None
        return error or f"its process ended with status {process.returncode}"

    def _send(self, message: dict[str, Any]) -> None:
        if self._process and self._process.stdin:
            with suppress(BrokenPipeError):  # the supervisor reports a dead process
                self._process.stdin.write(json.dumps(message, default=str).encode() + b"\n")
                self._process.stdin.flush()

    def _warn(self, cause: str, kept: bool) -> None:
        if self._warned:
            return
        self._warned = True
        if kept:
            flags = ["--include-online"] if self._was_online else []
            command = shlex.join(["wandb", "sync", *flags, str(self._folder)])
            rest = f"The metrics are kept; send them later with: {command}"
        else:
            rest = "The metrics are in metrics.jsonl."
        self._notify(f"W&B failed ({_printable(cause)}), which does not affect training. {rest}")


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", str(_PROGRAM)],  # -P: this folder's modules shadow no library's
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _printable(text: str) -> str:
    """One short line without the key or terminal escapes, whatever a server has answered."""
    if key := os.environ.get("WANDB_API_KEY", "").strip():
        text = text.replace(key, "***")
    return "".join(char if char.isprintable() else " " for char in text)[:300].strip()
