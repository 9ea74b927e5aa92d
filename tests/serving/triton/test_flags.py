"""Triton's command line, in the release that is installed and in later ones."""

import numpy as np
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.common.errors import HotrowWarning
from hotrow.serving.triton.installation import Installation, ensure_triton
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, serving
from support.graphs import weights
from support.serving import lookup_bundle

LIMIT, SHARING = "--http-max-input-size=67108864", "--allow-client-shm=true"


@pytest.fixture
def newer(tmp_path):
    """The installed Triton's usage, with the two flags that 26.04 has besides."""
    program = tmp_path / "tritonserver"
    usage = r"  --http-max-input-size <integer>\n\tText.\n  --allow-client-shm <boolean>\n"
    program.write_text(f"#!/bin/sh\n'{ensure_triton().program}' --help\nprintf '{usage}' >&2\n")
    program.chmod(0o755)
    return Installation(program)


def test_a_newer_triton_limits_requests_and_shares_memory_only_on_loopback(newer):
    assert ServeOptions().flags(newer)[-2:] == [LIMIT, SHARING]
    public = ServeOptions(Address("0.0.0.0")).flags(newer)
    assert LIMIT in public
    assert SHARING not in public
    own = ["--http-max-input-size=1000", "--allow-client-shm=false"]
    assert ServeOptions(triton_flags=own).flags(newer)[-4:] == [LIMIT, SHARING, *own]


def test_an_older_triton_gets_only_flags_that_it_knows_and_warns_in_public():
    if not (triton := ensure_triton()).wheel_site:
        pytest.skip("needs the Triton of NVIDIA's wheel")
    assert {flag.partition("=")[0] for flag in ServeOptions().flags(triton)} <= triton.known_flags
    with pytest.warns(HotrowWarning, match="requests of any size on 0.0.0.0"):
        ServeOptions(Address("0.0.0.0")).flags(triton)


def test_a_given_backend_directory_is_used_beside_our_backend(tmp_path, no_gpu):
    given, table = tmp_path / "given", weights(50, 4)
    ensure_triton().prepare_backends(given)
    (given / "hotrow").unlink()
    (given / "tensorrt").mkdir()
    flags = [f"--backend-directory={given}"]
    options = ServeOptions(Address.unused(), drain_seconds=0, triton_flags=flags)
    assert options.with_backends(ensure_triton()).has_tensorrt_backend
    with (
        serving([Bundle.open(lookup_bundle(tmp_path, table))], options) as server,
        hotrow.Client(server.address.url) as client,
    ):
        np.testing.assert_array_equal(client.predict({"k": [[3, 7]]})["y"][0], table[[3, 7]])
        assert (server.models.repository.root / "backends/python").resolve() == given / "python"


@pytest.mark.parametrize("flags", [["--backend-directory=absent"], ["--backend-directory"]])
def test_a_missing_backend_directory_is_named(flags):
    with pytest.raises(hotrow.HotrowError, match="--backend-directory: found"):
        ServeOptions(triton_flags=flags).with_backends(ensure_triton())
