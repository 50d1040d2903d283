"""The CPU cores that this process may use."""

import os
import sys


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
