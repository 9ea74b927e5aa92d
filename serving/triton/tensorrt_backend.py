"""Finds the version of the TensorRT that Triton's own backend would load."""

import re
import subprocess
import sys

from hotrow.serving.triton.installation import Installation

# It runs in a child process, since this one may hold another TensorRT.
_PRINT_VERSION = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).getInferLibVersion())"


def _output(*command: str) -> str:
    return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, errors="replace")


def tensorrt_version_of(triton: Installation) -> str | None:
    """Returns None if there is no such backend, or the dynamic loader finds it no TensorRT."""
    try:
        needs = _output("ldd", str(triton.backends / "tensorrt" / "libtriton_tensorrt.so"))
        if not (library := re.search(r"libnvinfer\.so\S* => (/.*) \(", needs)):
            return None
        version = int(_output(sys.executable, "-c", _PRINT_VERSION, library[1]).split()[-1])
    except (OSError, subprocess.CalledProcessError):
        return None
    # From version 10 each part has two digits, and before it the minor had one.
    major, rest = divmod(version, 10000 if version >= 100000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"
