"""Expresses an ONNX graph in PyTorch's operators, to be run as it is or traced for compiling."""
