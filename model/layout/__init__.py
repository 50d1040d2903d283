"""The layout language."""

from model.layout.stages import Block, Layout

__all__ = ["Block", "Layout"]
