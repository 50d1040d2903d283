"""Hydra's glue: from a command line to typed configs."""
