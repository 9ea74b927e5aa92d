"""Triton's inference protocol (KServe v2), over HTTP or gRPC."""
