"""Programs written for HPS, with only their import lines changed."""

import numpy as np
import pytest
import torch
from torch.utils.dlpack import to_dlpack

import hotrow as hugectr
import hotrow.torch as hps_torch
from hotrow import HotrowError
from hotrow.inference import HPS, InferenceParams, ParameterServerConfig, VolatileDatabaseParams
from support.tables import DEFAULT, assert_same_bits, make_case


@pytest.fixture
def case(tmp_path):
    return make_case(tmp_path, keys=np.concatenate([np.arange(-500, 500), [2**40, 2**32 - 1]]))


def parameters(folder="table", **changes):
    model = {
        "model_name": "m",
        "max_batchsize": 64,
        "hit_rate_threshold": 1.0,
        "dense_model_file": "",
        "sparse_model_files": [folder],
        "deployed_devices": [0],
        "use_gpu_embedding_cache": True,
        "cache_size_percentage": 0.5,
        "i64_input_key": True,
        "default_value_for_each_table": np.array([DEFAULT]),
        "embedding_cache_type": hugectr.inference.EmbeddingCacheType_t.Dynamic,
    }
    return ParameterServerConfig(
        emb_table_name={"m": ["items"]},
        embedding_vec_size={"m": [16]},
        max_feature_num_per_sample_per_emb_table={"m": [26]},
        inference_params_array=[InferenceParams(**model | changes)],
        volatile_db=VolatileDatabaseParams(hugectr.DatabaseType_t.hash_map),
    )


def test_from_parameters_and_by_hps_keywords(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = case.queries(100)
    for hps in HPS(parameters()), HPS(hps_json_config_file=str(case.config)):
        assert_same_bits(hps.lookup(h_keys=keys, model_name="m", table_id=0), case.expected(keys))
    with pytest.raises(
        HotrowError, match=r"ParameterServerConfig: models\[0\].gpucacheper: found 2"
    ):
        HPS(parameters(cache_size_percentage=2))
    with pytest.raises(HotrowError, match="expected 32-bit keys"):
        HPS(
            parameters(make_case(tmp_path, keys=[1]).config.parent / "table", i64_input_key=False)
        ).lookup([2**40], "m", 0)
    with pytest.raises(TypeError, match="expected max_batchsize"):
        InferenceParams("m")


@pytest.mark.parametrize("wrap", [to_dlpack, lambda tensor: tensor], ids=["capsules", "tensors"])
@pytest.mark.parametrize("moved", ["keys", "out", "both"])
def test_dlpack(case, device, wrap, moved):
    keys, out = torch.tensor(case.queries((9, 2)))[:, 1], torch.zeros(10, 16)
    expected = np.concatenate([case.expected(keys.numpy()), np.zeros((1, 16), np.float32)])
    if device is not None:
        keys = keys if moved == "out" else keys.cuda().repeat_interleave(2)[::2]
        out = out if moved == "keys" else out.cuda()
    HPS(case.config).lookup_fromdlpack(wrap(keys), wrap(out), "m", 0)
    assert_same_bits(out.cpu().numpy(), expected)


def test_a_capsule_can_still_be_used_after_a_lookup(case):
    hps, keys = HPS(case.config), case.queries(4)
    capsule = to_dlpack(torch.zeros(4, 16))
    hps.lookup_fromdlpack(to_dlpack(torch.tensor(keys)), capsule, "m", 0)
    assert_same_bits(torch.from_dlpack(capsule).numpy(), case.expected(keys))
    with pytest.raises(HotrowError, match="an unused DLPack capsule"):
        hps.lookup_fromdlpack(keys, capsule, "m", 0)
    with pytest.raises(HotrowError, match="out_tensor: the elements must be plain"):
        hps.lookup_fromdlpack(keys, torch.zeros(4, 16, dtype=torch.bfloat16), "m", 0)


def test_dlpack_takes_numpy_and_refuses_what_it_cannot_fill(case):
    hps, keys, out = HPS(case.config), case.queries(4), np.zeros((4, 16), np.float16)
    hps.lookup_fromdlpack(keys, out, "m", 0)
    assert_same_bits(out, case.expected(keys).astype(np.float16))
    for bad_keys, bad_out, cause in [
        (keys, out[:3], "expected at least 64 contiguous values"),
        (keys, np.zeros((4, 32), np.float32)[:, :16], "make it contiguous"),
        (keys, np.zeros((4, 16)), "found float64"),
        (keys.astype(np.float32), out, "keys: found float32"),
        ([1, 2], out, "keys: found list, expected an array or an unused DLPack capsule"),
    ]:
        with pytest.raises(HotrowError, match=cause):
            hps.lookup_fromdlpack(bad_keys, bad_out, "m", 0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64])
def test_cupy_and_numba_arrays_stay_on_the_gpu_and_on_their_stream(case, dtype):
    cupy, cuda = pytest.importorskip("cupy"), pytest.importorskip("numba.cuda")
    hps, keys = HPS(case.config), np.array([[3, -1], [499, 777]]).astype(dtype)
    expected = case.expected(keys.astype(np.int64))
    hps.lookup(cupy.asarray(keys), "m", 0)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        given, out = cupy.asarray(keys), cupy.zeros((2, 2, 16), np.float32)
        # Capture fails on any copy to the host, any wait, and sees only this stream.
        stream.begin_capture()
        hps.lookup_fromdlpack(given, out, "m", 0)
        graph = stream.end_capture()
        assert not out.any()
        graph.launch()
        assert_same_bits(out.get(), expected)
        assert_same_bits(hps.lookup(given[:, 1], "m", 0).get(), expected[:, 1])
    stream = cuda.stream()
    rows = hps.lookup(cuda.to_device(keys, stream), "m", 0)
    assert rows.stream is stream
    assert_same_bits(rows.copy_to_host(), expected)


@pytest.mark.gpu
def test_wide_keys_on_the_gpu_are_refused_by_a_table_of_32_bit_keys(tmp_path):
    case = make_case(tmp_path, keys=np.arange(9))
    hps = HPS(parameters(tmp_path / "table", i64_input_key=False))
    keys = torch.tensor([[4, 2**32 + 4], [5, 6]]).cuda()
    assert_same_bits(hps.lookup(keys[:, 0], "m", 0).cpu().numpy(), case.rows[[4, 5]])
    with pytest.raises(HotrowError, match="found 4294967300, expected 32-bit keys"):
        hps.lookup(keys[:, 1], "m", 0)


def test_the_pytorch_layer_survives_torch_compile(case, device):
    layer = hps_torch.LookupLayer(case.config, "m", 0, 16)
    model = torch.nn.Sequential(layer, torch.nn.Flatten(), torch.nn.ReLU())
    # Without a GPU, the default backend would spend half a minute in a C++ compiler.
    backend = "aot_eager" if device is None else "inductor"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for rows, dtype in (3, torch.int32), (7, torch.int32), (7, torch.int64):
        keys = np.random.default_rng(rows).integers(-600, 600, (rows, 2))
        found = compiled(torch.tensor(keys, dtype=dtype, device=device))
        assert found.is_cuda == (device is not None)
        assert_same_bits(found.cpu().numpy(), np.maximum(case.expected(keys), 0).reshape(rows, 32))
    with pytest.raises(HotrowError, match="emb_vec_size: found 8, expected 16"):
        hps_torch.LookupLayer(case.config, "m", 0, 8)(torch.tensor([[1]]))


@pytest.mark.gpu
def test_the_pytorch_layer_can_be_captured(case):
    layer, keys = hps_torch.LookupLayer(case.config, "m", 0, 16), torch.zeros(5, 2).long().cuda()
    layer(keys)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        rows = layer(keys)
    keys.copy_(torch.tensor(queries := case.queries((5, 2))))
    graph.replay()
    assert_same_bits(rows.cpu().numpy(), case.expected(queries))


def test_the_keras_layer_in_a_model_that_is_saved_and_loaded(case, tmp_path):
    tf = pytest.importorskip("tensorflow")
    import hotrow.keras as hps

    assert hps.Init(global_batch_size=1024, ps_config_file=str(case.config)) == "OK"
    ids, layer = tf.keras.Input((3,), dtype="int64"), hps.LookupLayer("m", 0, 16, tf.float32)
    tf.keras.Model(ids, layer(ids)).save(tmp_path / "m.keras")
    keys = case.queries((5, 3))
    expected = case.expected(keys)
    model = tf.keras.models.load_model(tmp_path / "m.keras")
    assert_same_bits(model.predict(keys, verbose=0), expected)
    norms = np.linalg.norm(expected, axis=-1, keepdims=True)
    np.testing.assert_allclose(layer(keys, max_norm=4.0), expected * np.minimum(1, 4 / norms), 1e-5)


@pytest.mark.parametrize("combiner", [None, "sum", "sqrtn"])
@pytest.mark.parametrize("weights", [None, np.float32([2, 0.5, 1, 3])])
def test_the_sparse_keras_layer(case, combiner, weights):
    tf = pytest.importorskip("tensorflow")
    import hotrow.keras as hps

    keys = np.array([7, 2**40, 7, 999])
    ids = tf.SparseTensor([[0, 0], [0, 1], [0, 2], [2, 0]], keys, [4, 3])
    layer = hps.SparseLookupLayer("m", 0, 16, tf.float32, ps_config_file=str(case.config))
    given = None if weights is None else ids.with_values(weights)
    expected = case.pooled(keys, [0, 3, 3, 4, 4], combiner or "mean", weights)
    for call in layer, tf.function(layer):
        found = call(sp_ids=ids, sp_weights=given, combiner=combiner)
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
