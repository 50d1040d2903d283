"""`parallel=auto`: the fastest way to spread a job over a number of ranks."""

from parallel.planner.auto.rounds import Entry, search_everything
from parallel.planner.auto.space import SETTINGS, Space

__all__ = ["SETTINGS", "Entry", "Space", "search_everything"]
