"""The files of a Python environment in which Triton's Python backend can run hotrow."""

import importlib.metadata
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from hotrow.common.errors import HotrowError
from hotrow.plugin import _native
from hotrow.serving.backend import _executor
from hotrow.serving.triton.activation import SITE_PACKAGES

BACKEND_NEEDS = ("numpy", "onnx", "onnx-graphsurgeon", "onnxruntime", "pydantic", "rich")
"""A server reads no click logs, so the archive needs none of the libraries that do."""
# The torch runtime builds its adapter from C++ sources, on the machine that serves.
_SOURCE_SUFFIXES = (".py", ".cpp", ".h")


def _with_dependencies(names: Iterable[str]) -> list[importlib.metadata.Distribution]:
    """Return these installed distributions, and all that they require."""
    found: dict[str, importlib.metadata.Distribution] = {}
    wanted, seen = [(name, "") for name in names], set()
    while wanted:
        name, extra = wanted.pop()
        name = canonicalize_name(name)
        if (name, extra) in seen:
            continue
        seen.add((name, extra))
        try:
            distribution = found[name] = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            raise HotrowError(f"cannot pack {name}, which is not installed") from None
        for need in map(Requirement, distribution.requires or []):
            if need.marker is None or need.marker.evaluate({"extra": extra}):
                wanted += [(need.name, each) for each in ("", *need.extras)]
    return list(found.values())


def package_files(names: Iterable[str]) -> Iterator[tuple[Path, Path]]:
    """Yield the path and the archive path of each file of hotrow and of these packages."""
    package = Path(__file__).parents[2]
    for folder, _, files in os.walk(package, followlinks=True):
        for path in (Path(folder, name) for name in files if name.endswith(_SOURCE_SUFFIXES)):
            yield path, SITE_PACKAGES / "hotrow" / path.relative_to(package)
    # The libraries are those that this process would load. An editable install may keep them apart
    # from the sources, and a checkout may hold the extension modules of other Python versions.
    for module in (_native, _executor):
        place = SITE_PACKAGES.joinpath(*module.__name__.split(".")).parent
        library = Path(str(module.__file__))
        for path in (library, *library.parent.glob("lib*.so")):
            yield path, place / path.name
    for distribution in _with_dependencies(names):
        for entry in distribution.files or []:
            path = Path(str(distribution.locate_file(entry)))
            if ".." not in entry.parts and entry.suffix != ".pyc" and path.is_file():
                yield path, SITE_PACKAGES / entry
