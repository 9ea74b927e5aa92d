"""Scoring through a server. Needs no CUDA and no framework."""

from hotrow.client.client import Client
from hotrow.client.transports.base import UnavailableError

__all__ = ["Client", "UnavailableError"]
