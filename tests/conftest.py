import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from hotrow.bundle.bundle import Bundle
from hotrow.plugin.lookup.table import why_no_gpu
from hotrow.serving.triton.installation import ensure_triton
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, serving
from support.cli import hotrow
from support.long_run import IS_LONG_RUN
from support.releases import stamped_bundle
from support.serving import picky_bundle

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=int(os.environ.get("HOTROW_TEST_EXAMPLES", 40)),
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

TESTS = Path(__file__).parent

# Tests run side by side. PyTorch's idle threads would spin on cores that others need.
# PyTorch reads this as it is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.fixture(scope="session", autouse=True)
def own_state(tmp_path_factory):
    """The notes of which engines were built here stay out of the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        # Compiling takes long, so only tests with the `compiling` fixture do it, unless the caller
        # asks for more. What has been compiled is kept for the next run.
        patch.setenv("HOTROW_COMPILE", os.environ.get("HOTROW_COMPILE", "0"))
        patch.setenv("XDG_CACHE_HOME", str(TESTS.parent / "build" / "cache"))
        patch.delenv("HOTROW_TRUST", raising=False)
        yield


@pytest.fixture
def compiling(monkeypatch):
    monkeypatch.setenv("HOTROW_COMPILE", "1")


def pytest_runtest_setup(item):
    # CI has no GPU, so its time is no reason to leave out a test that needs one.
    if item.get_closest_marker("slow") and not (IS_LONG_RUN or item.get_closest_marker("gpu")):
        pytest.skip("is slow; run `make test-long`")
    if item.get_closest_marker("gpu") and (why := why_no_gpu()):
        pytest.skip(f"needs a GPU: {why}")


@pytest.fixture(params=[None, pytest.param(0, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def device(request):
    return request.param


@pytest.fixture
def no_gpu():
    if not why_no_gpu():
        pytest.skip("tests a machine without a GPU")


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("HOTROW_TEST_DATA", TESTS.parent.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("real inputs may not be redistributed; point HOTROW_TEST_DATA at them")
    return folder


@pytest.fixture(scope="session")
def fixtures():
    return TESTS / "fixtures"


@pytest.fixture
def bundle(tmp_path, fixtures):
    """A copy of a small trained bundle, free to damage."""
    return shutil.copytree(fixtures / "bundle_v1", tmp_path / "bundle")


@pytest.fixture(scope="session")
def stamped_original(tmp_path_factory):
    """The model of support/releases.py at version 0. Tests change only copies of it."""
    return stamped_bundle(tmp_path_factory.mktemp("stamped"))


@pytest.fixture(scope="session")
def criteo_demo(real_data, tmp_path_factory):
    """What `hotrow demo` writes for the real Criteo rows.

    A GPU machine without TensorFlow can be given that folder in HOTROW_TEST_DEMO.
    """
    if "HOTROW_TEST_DEMO" in os.environ:
        return Path(os.environ["HOTROW_TEST_DEMO"])
    folder = tmp_path_factory.mktemp("criteo")
    printed = hotrow("demo", real_data / "criteo" / "train_10k.tsv", "--out", folder)
    (folder / "printed.txt").write_text(printed)
    return folder


@pytest.fixture(scope="session")
def server(fixtures, tmp_path_factory):
    """A real Triton on loopback, with the models "fixture" and "m". With a GPU, it runs there."""
    ensure_triton()
    folders = [fixtures / "bundle_v1", picky_bundle(tmp_path_factory.mktemp("a folder"))]
    options = ServeOptions(Address.unused(), drain_seconds=0)
    with serving([Bundle.open(folder) for folder in folders], options) as running:
        yield running
