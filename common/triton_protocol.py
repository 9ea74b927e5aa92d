"""The names that a Triton server and its clients must agree on."""

from typing import Any

import numpy as np

Json = dict[str, Any]

NUMPY_TYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    "BYTES": np.dtype(object),
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}
TRITON_TYPES = {dtype: name for name, dtype in NUMPY_TYPES.items()}

MAX_ROWS_PARAMETER = "max_rows"
"""The model parameter with the row limit of a model for which Triton declares no batch axis."""
METRICS_PORT_PARAMETER = "metrics_port"
"""The model parameter with the port of the server's metrics, which no call of Triton's gives."""
SHARED_PARAMETER = "shared"
"""The model parameter that lists, in JSON, the inputs that a request sends only once."""
ITEM_KEY_PARAMETER = "item_key"
"""The model parameter that names the input by which the server looks up the items' features."""
