"""A client for a Triton server. It needs neither CUDA nor a machine-learning framework."""

from hotrow.client.client import Client
from hotrow.client.ranking import Ranking
from hotrow.client.transports.base import UnavailableError

__all__ = ["Client", "Ranking", "UnavailableError"]
