"""Allocates a rank's weights, and keeps them in sync across ranks."""
