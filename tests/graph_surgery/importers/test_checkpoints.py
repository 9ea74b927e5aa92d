import numpy as np
import pytest
import torch

import hotrow
from hotrow.bundle import table_files
from support.graphs import weights

ROWS = weights(50, 8)


@pytest.fixture(autouse=True)
def several_pieces(monkeypatch):
    monkeypatch.setattr(table_files, "_CHUNK_BYTES", 16 * 8 * 4)


def assert_written(folder, keys=range(50), rows=ROWS):
    stored = table_files.map_table(folder, 8)
    assert stored[0].tolist() == list(keys)
    np.testing.assert_array_equal(stored[1], rows)


@pytest.mark.parametrize("kind", ["module", "layer", ".pt", ".safetensors", ".npy"])
def test_from_pytorch(tmp_path, kind):
    layer, path = torch.nn.Embedding.from_pretrained(torch.tensor(ROWS)), tmp_path / f"m{kind}"
    model = torch.nn.ModuleDict({"ids": layer, "dense": torch.nn.Linear(8, 2)})
    if kind == ".pt":
        torch.save({"epoch": 3, "model": model.state_dict()}, path)
    elif kind == ".safetensors":
        pytest.importorskip("safetensors.torch").save_file(model.state_dict(), path)
    elif kind == ".npy":
        np.save(path, ROWS)
    source = {"module": model, "layer": layer}.get(kind, path)
    name = None if kind in ("layer", ".npy") else "ids"
    hotrow.export_table(source, tmp_path / "t", name=name, keys=np.arange(50) << 40)
    assert_written(tmp_path / "t", np.arange(50) << 40)


def test_bfloat16_weights_that_are_being_trained(tmp_path):
    parameter = torch.nn.Parameter(torch.tensor(ROWS).bfloat16())
    hotrow.export_table(parameter, tmp_path / "t")
    assert_written(tmp_path / "t", rows=parameter.float().detach())


@pytest.mark.parametrize("kind", ["model", "variable", "m.keras", "m.weights.h5", "checkpoint"])
def test_from_keras(tmp_path, kind):
    tf, keras = pytest.importorskip("tensorflow"), pytest.importorskip("keras")
    layer, path = keras.layers.Embedding(50, 8, weights=ROWS, name="embedding"), tmp_path / kind
    model = keras.Sequential([keras.Input((3,), dtype="int64"), layer, keras.layers.Dense(2)])
    if kind == "checkpoint":
        path = tf.train.Checkpoint(embedding=layer.embeddings.value).save(path)
    elif "." in kind:
        (model.save if kind == "m.keras" else model.save_weights)(path)
    source = {"model": model, "variable": layer.embeddings}.get(kind, path)
    hotrow.export_table(source, tmp_path / "t", name=None if kind == "variable" else "embedding")
    assert_written(tmp_path / "t")


def test_bad_sources_are_refused_with_the_cause(tmp_path):
    (tmp_path / "text.pt").write_text("no checkpoint")
    torch.save(torch.nn.Linear(2, 2), tmp_path / "pickled.pt")
    for source, options, cause in [
        ({"a": ROWS, "b": ROWS}, {}, r"found 2 matrices, expected one; it has a \[50, 8\], b"),
        ({"a": ROWS}, {"name": "c"}, "found 0 matrices named 'c'"),
        (ROWS, {"keys": [1, 2]}, r"keys: found shape \[2\], expected \[50\]"),
        (tmp_path / "gone.pt", {}, "No such file"),
        (tmp_path / "text.pt", {}, "cannot read its weights"),
        (tmp_path / "pickled.pt", {}, "loading those could run code"),
    ]:
        with pytest.raises(hotrow.HotrowError, match=cause):
            hotrow.export_table(source, tmp_path / "t", **options)
    assert not (tmp_path / "t").exists()


@pytest.mark.parametrize("values", [[[1j]], [["a"]]])
def test_only_real_numbers_make_a_table(tmp_path, values):
    with pytest.raises(hotrow.HotrowError, match="expected real numbers"):
        hotrow.export_table(np.array(values), tmp_path / "table")


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_a_quantised_table_is_not_imported_as_its_bytes(tmp_path):
    codes = torch.arange(400, dtype=torch.int32).reshape(50, 8).to(torch.uint8)
    torch.save({"t.weight": codes}, tmp_path / "packed.pt")
    scaled = torch.quantize_per_tensor(torch.tensor(ROWS), 0.1, 0, torch.qint8)
    for source in (tmp_path / "packed.pt", scaled, codes.numpy().view(np.int8)):
        with pytest.raises(hotrow.HotrowError, match="so it is quantised"):
            hotrow.export_table(source, tmp_path / "t")
    assert not (tmp_path / "t").exists()
