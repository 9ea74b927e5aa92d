"""The model and its training. `dlrm`, and whatever imports it, needs TensorFlow."""
