import pytest

from hotrow.hps_config.bundle import Bundle
from hotrow.serving.triton.installation import ensure_triton
from hotrow.serving.triton.process import Address
from hotrow.serving.triton.serve import ServeOptions, serving
from support.serving import picky_bundle


@pytest.fixture(scope="session")
def server(fixtures, tmp_path_factory):
    """A real Triton on loopback, with the models "fixture" and "m". With a GPU, it runs there."""
    ensure_triton()
    folders = [fixtures / "bundle_v1", picky_bundle(tmp_path_factory.mktemp("a folder"))]
    options = ServeOptions(Address.unused(), drain_seconds=0)
    with serving([Bundle.open(folder) for folder in folders], options) as running:
        yield running
