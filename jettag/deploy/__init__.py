"""Exchange with other tools: ONNX export, and importers of weights."""
