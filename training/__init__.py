"""The DLRM and its training. Modules that import `dlrm` or `cluster` need TensorFlow."""
