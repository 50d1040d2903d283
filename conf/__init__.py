"""YAML groups and experiments, and the typed schema."""
