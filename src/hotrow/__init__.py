"""Exact, fast serving of recommenders whose embedding tables outgrow GPU memory.

The names in `__all__` are the public API. Everything else may change between releases.
"""

import importlib
from typing import TYPE_CHECKING, Any

from hotrow import plugin
from hotrow.common.errors import HotrowError

if TYPE_CHECKING:
    from hotrow.hps_config.table import write_table
    from hotrow.plugin.hps import HPS
    from hotrow.serving.client.http import Client
    from hotrow.serving.runtimes.choice import load

__all__ = ["HPS", "Client", "HotrowError", "load", "plugin", "write_table"]

# Imported on first use, so that a client never loads CUDA and the CLI starts quickly.
_HOMES = {
    "Client": "hotrow.serving.client.http",
    "HPS": "hotrow.plugin.hps",
    "load": "hotrow.serving.runtimes.choice",
    "write_table": "hotrow.hps_config.table",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hotrow' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
