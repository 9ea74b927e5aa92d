"""A drop-in replacement for HPS's `hugectr.inference`."""

from hotrow.hps_config.parameters import (
    EmbeddingCacheType_t,
    InferenceParams,
    ParameterServerConfig,
    PersistentDatabaseParams,
    UpdateSourceParams,
    VolatileDatabaseParams,
)
from hotrow.plugin.lookup.hps import HPS

__all__ = [
    "HPS",
    "EmbeddingCacheType_t",
    "InferenceParams",
    "ParameterServerConfig",
    "PersistentDatabaseParams",
    "UpdateSourceParams",
    "VolatileDatabaseParams",
]
