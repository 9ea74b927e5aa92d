"""The DLRM and its training loop. Only `settings` and `dataset` import without TensorFlow."""
