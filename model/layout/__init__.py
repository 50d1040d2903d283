"""The layout language."""

from model.layout.build import even_layout, parse_layout
from model.layout.megatron import megatron_refusal
from model.layout.stages import Block, Layout

__all__ = ["Block", "Layout", "even_layout", "megatron_refusal", "parse_layout"]
