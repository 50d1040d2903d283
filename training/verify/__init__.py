"""Comparing a job's ranks with one process."""

from conf.moves import released_names

__getattr__ = released_names(__name__)
