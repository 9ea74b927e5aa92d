"""Finds the version of the TensorRT that Triton's own backend would load."""

import re
import subprocess
import sys

from hotrow.serving.triton.installation import Installation

# It runs in a child process, since this one may hold another TensorRT.
_PRINT_VERSION = (
    "import ctypes, sys; from hotrow.serving.engine.library import library_version;"
    "print(library_version(ctypes.CDLL(sys.argv[1])))"
)


def _output(*command: str) -> str:
    return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, errors="replace")


def tensorrt_version_of(triton: Installation) -> str | None:
    """Returns None if there is no such backend, or the dynamic loader finds it no TensorRT."""
    try:
        needs = _output("ldd", str(triton.backends / "tensorrt" / "libtriton_tensorrt.so"))
        if not (library := re.search(r"libnvinfer\.so\S* => (/.*) \(", needs)):
            return None
        return _output(sys.executable, "-c", _PRINT_VERSION, library[1]).split()[-1]
    except (OSError, subprocess.CalledProcessError):
        return None
