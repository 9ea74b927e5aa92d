"""Replaces HPS's `hierarchical_parameter_server`: `import hotrow.keras as hps`."""

from hotrow.common.errors import require

require("tensorflow", "train")

from hotrow.plugin.layers.keras import Init, LookupLayer, SparseLookupLayer  # noqa: E402

__all__ = ["Init", "LookupLayer", "SparseLookupLayer"]
