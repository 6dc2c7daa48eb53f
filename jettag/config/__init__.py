"""Run configs: their schema, YAML files and overrides."""

DEFAULT_MODEL = "top-reln-plus"  # a shipped config, and the shipped weights of that name
