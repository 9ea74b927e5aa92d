"""Scoring through a server. Needs no CUDA and no framework."""

from hotrow.serving.client.client import Client
from hotrow.serving.client.transports.base import UnavailableError

__all__ = ["Client", "UnavailableError"]
