"""The zoo on a GPU. `python tests/support/zoo.py build/zoo` writes its bundles on any machine."""

import os
from pathlib import Path

import pytest

from hotrow.bundle.bundle import Bundle
from hotrow.serving.runtimes.torch import CompiledRuntime, open_torch_runtime
from hotrow.serving.verify.checks import GPU_TOLERANCE
from support import zoo
from support.long_run import IS_LONG_RUN

pytestmark = pytest.mark.gpu
FOLDER = Path(
    os.environ.get("HOTROW_TEST_ZOO_BUNDLES", Path(__file__).parents[1] / "build" / "zoo")
)
# Each compilation takes about a minute, so only `make test-long` compiles all.
COMPILED = zoo.CONVERTED if IS_LONG_RUN else ["DLRM", "GRU4Rec", "ComirecDR"]


def folder_of(name, tmp_path):
    if (FOLDER / name).is_dir():
        return FOLDER / name
    pytest.importorskip("torchrec" if name.startswith("DLRM") else "torch_rechub")
    zoo.write(name, tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", COMPILED)
def test_compiled(tmp_path, name, compiling):
    folder = folder_of(name, tmp_path)
    runtime = open_torch_runtime(Bundle.open(folder / "bundle"), 0, "fp32")
    assert isinstance(runtime, CompiledRuntime)
    zoo.check(folder, runtime, GPU_TOLERANCE)


@pytest.mark.parametrize("name", zoo.CONVERTED)
def test_one_operator_at_a_time(tmp_path, name):
    folder = folder_of(name, tmp_path)
    runtime = open_torch_runtime(Bundle.open(folder / "bundle"), 0, "fp32", compiles=False)
    zoo.check(folder, runtime, GPU_TOLERANCE)
