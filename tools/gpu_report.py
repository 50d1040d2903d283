"""Measures and tests this machine's GPU within a time limit, with no network, and writes a report.

It needs only the standard library and the wheels of `make wheels`, which it installs in a temporary
folder. Each line is written as it comes. Without a GPU it runs on the null runtime.
"""

import argparse
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tools.null_cuda.build import has_real_gpu
from tools.pack_wheels import ROOT, WHEELS

_OWN_WHEELS = WHEELS / sysconfig.get_python_version()
_GRACE_S = 10  # for an interrupted command to say what it has done
# Their jobs share one GPU's memory, with up to eight ranks each. Those of values are small.
_MOST_WORKERS, _MOST_WORKERS_FOR_VALUES = 4, 8


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "outputs/gpu_report.md")
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for all of it")
    parser.add_argument("--small", action="store_true", help="tiny models and few tests")
    options = parser.parse_args()
    started = time.monotonic()
    deadline = started + options.minutes * 60 - _GRACE_S
    options.out.parent.mkdir(parents=True, exist_ok=True)

    passed = True
    with tempfile.TemporaryDirectory() as packages, options.out.open("w", encoding="utf-8") as out:

        def write(text: str) -> None:
            for stream in (out, sys.stdout):
                print(text, file=stream, flush=True)

        write("# GPU report\n")
        write("On a real GPU." if has_real_gpu() else "On the null runtime: no GPU ran.")
        if WHEELS.exists() and not _OWN_WHEELS.exists():
            pack = f"python -m tools.pack_wheels --python {_OWN_WHEELS.name}"
            write(f"wheels/ has none for this Python, so none are installed. `{pack}` packs them.")
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), packages])}
        for title, arguments in _commands(packages, options.small).items():
            write(f"\n## {title}\n")
            indent = "" if title == "Benchmark" else "    "  # the benchmark prints Markdown
            verdict = _run(arguments, environment, deadline, write, indent)
            write(f"\n{title}: {verdict}, {time.monotonic() - started:.0f} s from the start.")
            passed &= verdict == "passed"
    print(f"Report: {options.out}")
    return 0 if passed else 1


def _commands(packages: str, small: bool) -> dict[str, list]:
    """One after the other, so that the benchmark has the GPU to itself."""
    runtime = [] if has_real_gpu() else ["-m", "tools.null_cuda", "--"]

    def tests(marks: str, most_workers: int) -> list[str]:
        workers = max(2, min(most_workers, len(os.sched_getaffinity(0)) // 2))
        return [
            *("-m", "pytest", "tests/cuda", "-m", marks, f"--numprocesses={workers}"),
            *("--dist=worksteal", "--timeout=400", "-v", "--no-header", "--tb=short"),
            *("-p", "no:cacheprovider"),
            *(["-k", "test_snapshots or conversations_train"] if small else []),
        ]

    wheels = sorted(_OWN_WHEELS.glob("*.whl"))
    install = ["-m", "pip", "install", "--quiet", "--no-index", "--no-deps", f"--target={packages}"]
    return {
        **({"Wheels": [*install, *wheels]} if wheels else {}),
        "Benchmark": [*runtime, "-m", "benchmarks.gpu", *(["--small"] if small else [])],
        "Tests of values": tests("real_gpu", _MOST_WORKERS_FOR_VALUES),
        "Other tests": tests("not real_gpu and not null_runtime", _MOST_WORKERS),
    }


def _run(
    arguments: list,
    environment: dict[str, str],
    deadline: float,
    write: Callable[[str], None],
    indent: str,
) -> str:
    """Run Python with these arguments, pass on its lines, and return how it ended."""
    if time.monotonic() > deadline:
        return "not started, for lack of time"
    process = subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    )

    def pass_on() -> None:
        for line in process.stdout:
            write(indent + line.rstrip())

    reader = threading.Thread(target=pass_on, daemon=True)
    reader.start()
    try:
        return "FAILED" if process.wait(deadline - time.monotonic()) else "passed"
    except subprocess.TimeoutExpired:
        return "STOPPED at the time limit"
    finally:
        _end_group(process)
        reader.join(1)


def _end_group(process: subprocess.Popen) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_S)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main())
