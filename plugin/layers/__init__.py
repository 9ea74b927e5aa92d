"""The lookup as a layer of Keras or PyTorch, for inference."""
