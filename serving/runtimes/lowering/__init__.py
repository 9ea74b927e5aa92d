"""A bundle's ONNX graph as a list of PyTorch calls."""
