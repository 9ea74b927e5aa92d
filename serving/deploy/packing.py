"""The files of a Python environment in which Triton's Python backend can run hotrow."""

import importlib.metadata
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from hotrow.client import _turns
from hotrow.common.errors import HotrowError
from hotrow.serving.triton.activation import SITE_PACKAGES

BACKEND_NEEDS = ("numpy", "onnx", "onnx-graphsurgeon", "onnxruntime", "pydantic", "rich")
"""Serving reads no logs, which spares the archive Arrow and Numba."""


def _with_dependencies(names: Iterable[str]) -> list[importlib.metadata.Distribution]:
    found: dict[str, importlib.metadata.Distribution] = {}
    wanted, seen = [(name, "") for name in names], set()
    while wanted:
        name, extra = wanted.pop()
        if (key := (canonicalize_name(name), extra)) in seen:
            continue
        seen.add(key)
        try:
            distribution = found[key[0]] = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            raise HotrowError(f"cannot pack {name}, which is not installed") from None
        for need in map(Requirement, distribution.requires or []):
            if need.marker is None or need.marker.evaluate({"extra": extra}):
                wanted += [(need.name, each) for each in ("", *need.extras)]
    return list(found.values())


def package_files(names: Iterable[str]) -> Iterator[tuple[Path, Path]]:
    """hotrow's files and those of these packages: where each is, and its place when packed."""
    package = Path(__file__).parents[2]
    libraries = Path(_turns.__file__).parents[2]  # An editable install keeps them apart.
    for folder, _, files in os.walk(package, followlinks=True):
        for path in (Path(folder, name) for name in files if name.endswith(".py")):
            yield path, SITE_PACKAGES / "hotrow" / path.relative_to(package)
    for path in libraries.rglob("*.so"):
        yield path, SITE_PACKAGES / "hotrow" / path.relative_to(libraries)
    for distribution in _with_dependencies(names):
        for entry in distribution.files or []:
            path = Path(str(distribution.locate_file(entry)))
            if ".." not in entry.parts and entry.suffix != ".pyc" and path.is_file():
                yield path, SITE_PACKAGES / entry
