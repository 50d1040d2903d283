"""A run's metrics: metrics.jsonl, and its copy in W&B."""

from training.tracking.tracker import Tracker

__all__ = ["Tracker"]
