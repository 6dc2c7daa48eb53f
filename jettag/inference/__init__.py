"""From a model and jets to scores."""
