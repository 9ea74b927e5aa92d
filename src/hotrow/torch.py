"""Replaces HPS's `hps_torch`: `import hotrow.torch as hps_torch`."""

from hotrow.common.errors import require

require("torch", "torch")

from hotrow.plugin.layers.torch import LookupLayer  # noqa: E402

__all__ = ["LookupLayer"]
