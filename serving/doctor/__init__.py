"""Checks that the driver, CUDA, TensorRT, Triton and a bundle are compatible."""
