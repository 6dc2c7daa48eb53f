"""Training a tagger: its config, data, loss and validation, and its use of pretrained models."""
