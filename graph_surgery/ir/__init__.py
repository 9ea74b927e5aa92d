"""Reads, edits and interprets ONNX graphs."""
