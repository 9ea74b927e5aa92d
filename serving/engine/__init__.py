"""Builds TensorRT engines that contain the lookup plugin."""
