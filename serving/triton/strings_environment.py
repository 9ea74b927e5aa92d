"""A Python environment with NumPy 1, for the steps of an ensemble that handle strings.

Under NumPy 2 a string tensor kills Triton's Python stub, and DLPack cannot carry one.
`python -m hotrow.serving.triton.strings_environment` downloads that NumPy ahead of `hotrow serve`.
"""

import site
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from hotrow.common.errors import HotrowError
from hotrow.serving.triton.activation import SITE_PACKAGES, write_activation
from hotrow.serving.triton.installation import PRIVATE_SITES, install_privately

STRINGS_ENVIRONMENT = "strings"
"""The environment's folder, inside that of an ensemble's version."""
_NUMPY = "numpy==1.26.4"
_LAST_PYTHON = (3, 12)
_SITE = PRIVATE_SITES / f"numpy1-{sysconfig.get_python_version()}"


def ensure_numpy_1() -> Path:
    if sys.version_info[:2] > _LAST_PYTHON:
        raise HotrowError(
            f"found Python {sysconfig.get_python_version()}, expected 3.11 or 3.12: Triton needs "
            "NumPy 1 for strings, which has no build for later versions"
        )
    if not (_SITE / "numpy").is_dir():
        install_privately(_NUMPY, _SITE, "NumPy 1")
    return _SITE


def write_strings_environment(folder: Path, search: Sequence[str] | None = None) -> None:
    """`search` has the lines of a .pth file. By default: NumPy 1, then all that we can import."""
    if search is None:
        ours = [path for path in sys.path[1:] if Path(path).is_dir()]
        hooks = f"import site; list(map(site.addsitedir, {site.getsitepackages()!a}))"
        search = [str(ensure_numpy_1()), *ours, hooks]  # An editable install is such a hook.
    write_activation(folder)
    (folder / SITE_PACKAGES).mkdir(parents=True)
    (folder / SITE_PACKAGES / "hotrow.pth").write_text("\n".join(search) + "\n")


if __name__ == "__main__":
    try:
        print(f"NumPy 1: {ensure_numpy_1()}")
    except (HotrowError, OSError) as error:
        sys.exit(f"error: {error}")
