"""Hugging Face text models as bundles: strings in, a tokeniser, the graph, and then answers."""
