"""PyTorch's checkpoints, read a few rows at a time and without running their code."""

import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

import hotrow
from hotrow.bundle.table_files import map_table
from hotrow.graph_surgery.importers.pytorch.checkpoint_files import read_checkpoint
from hotrow.graph_surgery.importers.pytorch.tensors import StoredTensor
from hotrow.graph_surgery.importers.pytorch.weights import Weight, WeightSource
from support.cli import hotrow as cli
from support.cli import hotrow_error

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
TABLE = torch.arange(70.0).reshape(10, 7)
STATE = {"table": TABLE, "turned": TABLE.T[1:], "half": TABLE.bfloat16(), "step": torch.tensor(3)}


def save(state, path):
    if path.suffix == ".safetensors":
        safetensors.torch.save_file({n: t.contiguous().clone() for n, t in state.items()}, path)
    elif path.suffix:
        torch.save(state, path)
    else:
        dcp.save(state, checkpoint_id=path, no_dist=True)
    return path


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return [read_checkpoint(save(STATE, folder / n)) for n in ("a.pt", "a.safetensors", "a")]


@given(start=st.integers(0, 11), count=st.integers(0, 11))
def test_any_rows_of_any_layout(checkpoints, start, count):
    for stored in checkpoints:
        assert stored["step"].whole().equal(STATE["step"])
        for name in ("table", "turned", "half"):
            assert stored[name][start : start + count].equal(STATE[name][start : start + count])


SHARDING = """
import sys, torch, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
rank, folder = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
mesh, table = init_device_mesh("cpu", (2,)), torch.arange(77.0).reshape(11, 7)
parts = {f"by{axis}": distribute_tensor(table, mesh, [Shard(axis)]) for axis in (0, 1)}
dcp.save({"model": parts, "epoch": 2}, checkpoint_id=f"{folder}/saved")
"""


@pytest.mark.slow
def test_shards_by_row_and_by_column_from_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = [subprocess.Popen([sys.executable, "-c", SHARDING, r, tmp_path]) for r in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]
    stored, table = read_checkpoint(tmp_path / "saved"), torch.arange(77.0).reshape(11, 7)
    assert list(stored) == ["model.by0", "model.by1"]
    for each in stored.values():
        assert each.whole().equal(table) and each[4:8].equal(table[4:8])
    (tmp_path / "saved" / "__1_0.distcp").unlink()
    with pytest.raises(hotrow.HotrowError, match=r"no file __1_0\.distcp, a shard of model\.by0"):
        hotrow.export_table(tmp_path / "saved", tmp_path / "t", name="by0")


def test_a_distributed_checkpoint_gives_a_table_but_is_no_model(tmp_path):
    folder = save(STATE, tmp_path / "saved")
    cli("table", "import", folder, "--name", "table", "--out", tmp_path / "t")
    np.testing.assert_array_equal(map_table(tmp_path / "t", 7)[1], TABLE)
    assert "is a PyTorch checkpoint" in hotrow_error("convert", folder, "--out", tmp_path / "b")
    (folder / ".metadata").unlink()
    with pytest.raises(hotrow.HotrowError, match=r"has no \.metadata"):
        hotrow.export_table(folder, tmp_path / "t")


@pytest.mark.parametrize("name", ["a.pt", "a"])
def test_pickled_code_does_not_run(tmp_path, name):
    class Toucher:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    path = save(STATE, tmp_path / name)
    if path.is_dir():
        (path / ".metadata").write_bytes(pickle.dumps(Toucher()))
    else:
        torch.save({"table": TABLE, "more": Toucher()}, path)
    with pytest.raises(hotrow.HotrowError, match="cannot read its weights"):
        read_checkpoint(path)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "a"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.9])
def test_a_truncated_file_is_named(tmp_path, name, kept):
    path = save({"table": TABLE}, tmp_path / name)
    file = next(path.glob("*.distcp")) if path.is_dir() else path
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(hotrow.HotrowError, match=str(file)):
        read_checkpoint(path)["table"].whole()


def test_a_file_that_was_zipped_again_is_not_read_as_its_compressed_bytes(tmp_path):
    with (
        zipfile.ZipFile(save(STATE, tmp_path / "a.pt")) as old,
        zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    with pytest.raises(hotrow.HotrowError, match="zipped again"):
        read_checkpoint(tmp_path / "b.pt")


def find(state, folder):
    """The model has a tied table on the meta device, and two dense weights with values."""
    own = StoredTensor.of(torch.zeros(7))
    weights = [Weight(["items.weight", "tied.weight"], (10, 7), torch.float32, None, True)]
    weights += [Weight([name], (7,), torch.float32, own, True) for name in ("weight", "bias")]
    found = WeightSource("M", save(state, folder / "a.pt")).find(weights)
    return [each.whole().sum().item() for each in found.values()]


def test_weights_are_found_under_a_trainers_keys(tmp_path):
    state = {"tied.weight": TABLE.half(), "weight": TABLE[0], "bias": TABLE[1]}
    wrapped = {"state": {f"module.{name}": each for name, each in state.items()}, "epoch": 3}
    assert find(state, tmp_path) == find(wrapped, tmp_path) == [2415, 21, 70]
    assert find({"items.weight": TABLE}, tmp_path) == [2415, 0, 0]
    for bad, cause in [
        ({"model": state, "average": state}, "under both 'model.' and 'average.'"),
        ({"items.weight": TABLE, "bias": TABLE[1]}, "has no tensor weight"),
        ({"other": TABLE}, "has no tensor weight"),
        (state | {"tied.weight": TABLE[1:]}, r"found shape \[9, 7\], expected \[10, 7\]"),
        (state | {"tied.weight": TABLE.byte()}, "found torch.uint8, expected torch.float32"),
        (state | {"tied.weight": TABLE.to("meta")}, "items.weight is on the meta device, and"),
    ]:
        with pytest.raises(hotrow.HotrowError, match=cause):
            find(bad, tmp_path)
