"""Native code includes headers only from its own folder and from the layers below it."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
# From the lowest layer to the highest.
LAYERS = [
    "core/base",
    "core/config",
    "core/table",
    "core/updates",
    "core/tiers",
    "core/lookup",
    "cuda/base",
    "cuda/kernels",
    "cuda/cache",
    "cuda/lookup",
    "triton",
    "triton/gate",
    "tensorrt",
    "tensorrt/rtx_alias",
    "bindings",
    "backend/executor",
    "backend/triton",
    "backend",
]
SOURCES = [
    path
    for folder in ("plugin", "serving")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".h", ".cpp", ".cuh", ".cu")
]


def folder_of(source):
    return layer_of("/".join(source.parent.relative_to(ROOT).parts[1:]))


def layer_of(folder):
    """The executor's subfolders are parts of it."""
    return "backend/executor" if folder.startswith("backend/executor/") else folder


def test_every_folder_has_a_layer():
    assert {folder_of(source) for source in SOURCES} == set(LAYERS)


def test_no_include_leads_to_a_higher_layer():
    includes = [
        (source, layer_of(folder))
        for source in SOURCES
        for folder in re.findall(r'^#include "(.+)/[^/]+"', source.read_text(), re.M)
    ]
    assert includes
    upward = [
        f"{source.relative_to(ROOT)} includes from {folder}"
        for source, folder in includes
        if LAYERS.index(folder) > LAYERS.index(folder_of(source))
    ]
    assert upward == []


def test_the_core_includes_no_header_of_cuda_or_python():
    foreign = re.compile(r"^#include <(cuda|Python|pybind11)", re.M)
    core = [source for source in SOURCES if folder_of(source).startswith("core/")]
    assert [source.name for source in core if foreign.search(source.read_text())] == []
