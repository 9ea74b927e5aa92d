"""The lookup: host tables, GPU caches and the TensorRT plugin, all in libhps_plugin.so."""

import importlib.util
import sys
from pathlib import Path

from hotrow.common.errors import HotrowError

__all__ = ["library_path"]

_MODULE = f"{__name__}._native"


def library_path() -> str:
    """The path of libhps_plugin.so, for ctypes and LD_PRELOAD.

    Import TensorRT first, then pass this to `ctypes.CDLL(path, ctypes.RTLD_GLOBAL)`.
    """
    if _MODULE in sys.modules:
        # The library registers its plugins as it loads, and ctypes will not load it a second time.
        sys.modules[_MODULE].register_plugins()
    spec = importlib.util.find_spec(_MODULE)
    if spec is None or spec.origin is None:
        raise HotrowError("the native library is not built; in hotrow's folder, run: pip install .")
    return str(Path(spec.origin).with_name("libhps_plugin.so"))
