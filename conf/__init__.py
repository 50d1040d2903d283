"""YAML groups and experiments, the typed schema, and the user-error type."""
