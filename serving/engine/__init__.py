"""Building TensorRT engines that hold the plugin."""
