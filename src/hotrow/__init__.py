"""Exact, fast serving of recommenders whose embedding tables outgrow GPU memory.

The public API is the names in `__all__`, and in the `__all__` of `hotrow.inference`,
`hotrow.keras`, `hotrow.plugin` and `hotrow.torch`. Everything else may change between releases.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from hotrow import plugin
from hotrow.common.errors import HotrowError
from hotrow.common.logs import log_to_console_by_default
from hotrow.hps_config.parameters import (
    DatabaseOverflowPolicy_t,
    DatabaseType_t,
    EmbeddingCacheType_t,
    InferenceParams,
    ParameterServerConfig,
    PersistentDatabaseParams,
    UpdateSourceParams,
    UpdateSourceType_t,
    VolatileDatabaseParams,
)

if TYPE_CHECKING:
    from hotrow import inference
    from hotrow.bundle.delta import write_delta
    from hotrow.bundle.table_files import write_table
    from hotrow.client import Client, UnavailableError
    from hotrow.graph_surgery.importers.checkpoints import export_table
    from hotrow.pipelines.convert_call import convert
    from hotrow.pipelines.loading import load
    from hotrow.pipelines.update_call import update
    from hotrow.plugin.lookup.hps import HPS

__all__ = [
    "HPS",
    "Client",
    "DatabaseOverflowPolicy_t",
    "DatabaseType_t",
    "EmbeddingCacheType_t",
    "HotrowError",
    "InferenceParams",
    "ParameterServerConfig",
    "PersistentDatabaseParams",
    "UnavailableError",
    "UpdateSourceParams",
    "UpdateSourceType_t",
    "VolatileDatabaseParams",
    "convert",
    "export_table",
    "inference",
    "load",
    "plugin",
    "update",
    "write_delta",
    "write_table",
]

log_to_console_by_default()
# Recent releases of ONNX Runtime report to their maker unless this is set before they start.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that a client never loads CUDA and the CLI starts quickly.
_LAZY_MODULES = {
    "Client": "hotrow.client",
    "HPS": "hotrow.plugin.lookup.hps",
    "UnavailableError": "hotrow.client",
    "convert": "hotrow.pipelines.convert_call",
    "export_table": "hotrow.graph_surgery.importers.checkpoints",
    "load": "hotrow.pipelines.loading",
    "update": "hotrow.pipelines.update_call",
    "write_delta": "hotrow.bundle.delta",
    "write_table": "hotrow.bundle.table_files",
}


def __getattr__(name: str) -> Any:
    if name == "inference":
        return importlib.import_module("hotrow.inference")
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'hotrow' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_MODULES[name]), name)
