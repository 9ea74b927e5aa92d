"""Hugging Face text models as bundles: a tokeniser, the graph, and then post-processing."""
