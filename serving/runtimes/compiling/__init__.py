"""Compiles a lowered graph ahead of time with AOTInductor, and caches the result."""
