"""Finds TensorRT's Python package, and registers the plugin with it."""

import ctypes
import functools
import importlib
import importlib.util
import os
from types import ModuleType
from typing import Any, Literal

from hotrow.common.errors import HotrowError
from hotrow.plugin import library_path

Flavour = Literal["tensorrt", "tensorrt-rtx"]
_MODULES: dict[Flavour, tuple[str, ...]] = {
    "tensorrt": ("tensorrt", "tensorrt_bindings"),
    "tensorrt-rtx": ("tensorrt_rtx", "tensorrt_rtx_bindings"),
}


def _module_name(flavour: Flavour) -> str | None:
    return next((name for name in _MODULES[flavour] if importlib.util.find_spec(name)), None)


def installed_flavour() -> Flavour:
    """Prefer TensorRT, and fall back to TensorRT-RTX."""
    for flavour in _MODULES:
        if _module_name(flavour):
            return flavour
    raise HotrowError(
        "found no TensorRT; run `pip install tensorrt` or, in hotrow's folder, "
        "`pip install '.[rtx]'`, which needs no GPU"
    )


def import_tensorrt(flavour: Flavour) -> ModuleType:
    if (name := _module_name(flavour)) is None:
        raise HotrowError(f"{flavour} is not installed")
    module = importlib.import_module(name)
    ctypes.CDLL(library_path(), ctypes.RTLD_GLOBAL)
    if module.get_plugin_registry().get_creator("HPS_TRT", "1", "") is None:
        raise HotrowError(f"the plugin did not register with {flavour} {module.__version__}")
    return module


def library_version(library: ctypes.CDLL) -> str:
    """Major, minor, patch and, if the library tells it, the number of the build."""
    version = library.getInferLibVersion()
    # From version 10 each part has two digits, and before it the minor had one.
    major, rest = divmod(version, 10000 if version >= 100000 else 1000)
    build = getattr(library, "getInferLibBuildVersion", None)
    return f"{major}.{rest // 100}.{rest % 100}" + (f".{build()}" if build else "")


def loaded_version(tensorrt: ModuleType) -> str:
    """The version of the library behind the bindings, which may be another build than they are."""
    version = str(tensorrt.__version__)
    try:
        name = f"libnvinfer.so.{version.partition('.')[0]}"
        return library_version(ctypes.CDLL(name, os.RTLD_NOLOAD))
    except OSError:  # TensorRT-RTX has no such library.
        return version


@functools.cache
def start_logger(tensorrt: ModuleType) -> Any:
    """Make a logger that keeps error messages in `.errors`, and register the standard plugins.

    The ONNX parser turns some operators into those plugins, so both building and loading an engine
    need them. Each call returns the same logger, because TensorRT and those plugins keep a pointer
    to the first one that they are given.
    """

    class Collector(tensorrt.ILogger):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            tensorrt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(tensorrt.ILogger.Severity.ERROR):
                self.errors.append(message)

    logger = Collector()
    if not tensorrt.init_libnvinfer_plugins(logger, ""):
        raise HotrowError(f"cannot register TensorRT's own plugins: {'; '.join(logger.errors)}")
    return logger
