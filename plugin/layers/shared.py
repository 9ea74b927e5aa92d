"""The tables behind the layers: one `HPS` for each configuration, kept while the process lives."""

import threading
from pathlib import Path
from typing import Any

from hotrow.common.errors import HotrowError
from hotrow.plugin.lookup.hps import HPS

_opened: dict[str, HPS] = {}
_lock = threading.Lock()


def shared_hps(ps_config_file: str) -> HPS:
    with _lock:
        if ps_config_file not in _opened:
            _opened[ps_config_file] = HPS(Path(ps_config_file))
        return _opened[ps_config_file]


def check_width(rows: Any, emb_vec_size: int, model_name: str, table_id: int) -> Any:
    """Return `rows`, unless the layer was declared with another width."""
    if rows.shape[-1] != emb_vec_size:
        raise HotrowError(
            f"emb_vec_size: found {emb_vec_size}, expected {rows.shape[-1]}, "
            f"the width of table {table_id} of {model_name}"
        )
    return rows
