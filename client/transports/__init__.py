"""Triton's protocol, over HTTP or gRPC."""
