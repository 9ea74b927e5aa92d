"""Parts of a real server stall, die and come back. No reply may be wrong, and no probe may lie."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.delta import Delta
from hotrow.plugin import _native
from hotrow.plugin.updates.live import LiveTable
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, serving
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.graphs import weights
from support.serving import (
    answers,
    compile_preload,
    group_of,
    lookup_bundle,
    serve_command,
    traffic,
    triton_of,
)
from support.tables import merge_json
from support.waiting import eventually, freeze

TABLE = weights(500, 4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return lookup_bundle(tmp_path_factory.mktemp("failures"), TABLE)


@pytest.fixture(scope="module")
def running(folder, tmp_path_factory):
    with serve_command(tmp_path_factory.mktemp("scratch"), folder) as started:
        yield started


@pytest.fixture(scope="module")
def in_python(folder, tmp_path_factory):
    """A server whose model is in the Python backend, since it may not be compiled."""
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("HOTROW_COMPILE", "0")
        scratch = tmp_path_factory.mktemp("scratch")
        patch.setenv("LD_PRELOAD", compile_preload("probing_backend", scratch))
        started = stack.enter_context(serve_command(scratch, folder, "--runtime=torch"))
        patch.undo()
        yield started


def stubs_of(triton):
    return [int(member.name) for member in group_of(triton) if int(member.name) != triton]


def probes(address):
    paths = ("health/ready", "models/m/ready")
    return [answers(f"http://{address.url}/v2/{path}") for path in paths]


def is_gone(process):
    stat = Path(f"/proc/{process}/stat")
    with contextlib.suppress(OSError):
        return stat.read_text().rpartition(")")[2].split()[0] == "Z"
    return True


@contextlib.contextmanager
def checked_traffic(address):
    """Yields the outcomes so far. Each request has keys of its own, so a swapped reply shows."""

    def call():
        keys = np.random.default_rng().integers(len(TABLE), size=(8, 2))
        try:
            rows = client.predict({"k": keys})["y"]
        except hotrow.UnavailableError:
            return "unavailable"
        np.testing.assert_array_equal(rows, TABLE[keys])
        return "right"

    client = hotrow.Client(address.url, "m", retries=0, join_calls=False)
    with client, traffic(call) as outcomes:
        eventually(lambda: "right" in outcomes)
        yield outcomes


def wait_for_right_answers(outcomes):
    since = len(outcomes)
    eventually(lambda: outcomes[since:][-5:] == ["right"] * 5)


def test_a_stalled_stub_never_answers_again_and_is_replaced(in_python):
    process, address = in_python
    triton = triton_of(process)
    (stub,) = stubs_of(triton)
    with checked_traffic(address) as outcomes:
        freeze(stub)
        eventually(lambda: "unavailable" in outcomes)
        assert is_gone(stub)  # Before the first failure was sent, so it cannot wake and reply.
        wait_for_right_answers(outcomes)
    assert triton_of(process) == triton
    assert probes(address) == [True, True]
    assert "no earlier version" in hotrow_error("models", "rollback", "--url", address.url)


def test_an_idle_server_is_unready_from_the_death_of_a_stub_until_it_is_replaced(in_python):
    process, address = in_python
    eventually(lambda: len(stubs_of(triton_of(process))) == 1)
    (stub,) = stubs_of(triton_of(process))
    freeze(process.pid)
    try:
        os.kill(stub, signal.SIGKILL)
        eventually(lambda: probes(address) == [False, False])
        assert answers(f"http://{address.url}/v2/health/live")
    finally:
        process.send_signal(signal.SIGCONT)
    eventually(lambda: probes(address) == [True, True])
    with checked_traffic(address) as outcomes:
        wait_for_right_answers(outcomes)


def test_a_crashed_triton_is_replaced_and_leaves_no_shared_memory(in_python):
    process, address = in_python
    triton = triton_of(process)
    maps = Path(f"/proc/{triton}/maps").read_text().splitlines()
    regions = [line for line in maps if "/dev/shm/" in line]
    assert regions
    assert all(line.endswith("(deleted)") for line in regions)
    with checked_traffic(address) as outcomes:
        os.kill(triton, signal.SIGABRT)
        eventually(lambda: is_gone(triton))
        wait_for_right_answers(outcomes)
    assert not group_of(triton)


def test_a_new_version_whose_scores_are_all_nan_is_refused(running, tmp_path):
    bad = lookup_bundle(tmp_path, TABLE, scale=np.nan)
    message = hotrow_error("models", "load", bad, "--url", running[1].url)
    assert "output y is NaN for every row" in message
    with checked_traffic(running[1]) as outcomes:
        wait_for_right_answers(outcomes)


def test_an_update_to_tables_that_a_frozen_version_does_not_use_fails(running, folder, tmp_path):
    url = f"--url={running[1].url}"
    other = lookup_bundle(tmp_path, weights(500, 4, seed=1), name="tuesday")
    hotrow.write_delta(tmp_path / "delta", [1], np.ones((1, 4)))
    cli("models", "load", other, "--name=m", "--freeze-sparse", url)
    message = hotrow_error("update", other, "--delta", tmp_path / "delta")
    assert "frozen tables of an earlier version" in message
    with checked_traffic(running[1]) as outcomes:
        wait_for_right_answers(outcomes)


def test_a_lost_stub_is_not_replaced_with_other_files(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "bundle")
    with serving([Bundle.open(copy)], ServeOptions(Address.unused(), drain_seconds=0)) as server:
        lookup_bundle(tmp_path, weights(500, 4, seed=1))
        with pytest.raises(hotrow.HotrowError, match="overwritten since they were served"):
            server.models.reload("m")
        os.kill(server.triton.process.pid, signal.SIGKILL)
        with pytest.raises(hotrow.HotrowError, match="Triton was ended by SIGKILL"):
            server.triton.broken_models()


@pytest.mark.parametrize("is_frozen", [False, True], ids=["own tables", "frozen tables"])
def test_a_server_that_runs_out_of_spare_rows_makes_room(folder, tmp_path, is_frozen):
    copy = shutil.copytree(folder, tmp_path / "bundle")
    (model,) = json.loads((copy / "hps.json").read_text())["models"]
    merge_json(copy / "hps.json", models=[model | {"spare_rows_per_table": [8]}])
    keys, rows = np.arange(1000, 1100), weights(100, 4, seed=2)
    with (
        serve_command(tmp_path, copy) as (_, address),
        hotrow.Client(address.url, retries=0) as client,
    ):
        if is_frozen:
            other = shutil.copytree(copy, tmp_path / "other")
            cli("models", "load", other, "--freeze-sparse", "--url", address.url)
        table = _native.find_table(str(copy / "hps.json"), "m", 0)
        LiveTable(table).update(Delta.of(keys, rows), "test", force=True)
        request = {"k": keys.reshape(50, 2)}
        eventually(lambda: np.array_equal(client.predict(request)["y"], rows.reshape(50, 2, 4)))


@pytest.mark.gpu
@pytest.mark.parametrize("compiles", ["0", "1"], ids=["Python backend", "native backend"])
def test_a_cuda_failure_is_no_fault_of_the_request_and_is_repaired(
    folder, tmp_path, monkeypatch, compiles
):
    monkeypatch.setenv("HOTROW_COMPILE", compiles)
    library = tmp_path / "trap.so"
    source = Path(__file__).parents[1] / "native" / "trap_on_request.cu"
    subprocess.run(["nvcc", "-shared", "-Xcompiler=-fPIC", source, "-o", library], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    monkeypatch.setenv("TRAP_FOLDER", str(tmp_path))
    with (
        serve_command(tmp_path, folder, "--gpus=0", "--runtime=torch") as (process, address),
        checked_traffic(address) as outcomes,
    ):
        (victim,) = stubs_of(triton_of(process)) or [triton_of(process)]
        (tmp_path / str(victim)).touch()
        eventually(lambda: "unavailable" in outcomes)
        eventually(lambda: is_gone(victim))
        wait_for_right_answers(outcomes)
        assert probes(address) == [True, True]
