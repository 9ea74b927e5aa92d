"""The choices that need TensorRT or several GPUs, as far as they go without them."""

import json
import shutil

import pytest
from google.protobuf import text_format

from hotrow import HotrowError
from hotrow.hps_config.bundle import Bundle
from hotrow.serving.triton import serve
from hotrow.serving.triton.installation import Installation
from hotrow.serving.triton.repository import write_model

model_config = pytest.importorskip("tritonclient.grpc.model_config_pb2")


@pytest.fixture
def plan(bundle, fixtures, tmp_path, monkeypatch):
    monkeypatch.setattr(serve, "why_no_gpu", lambda: "")
    monkeypatch.setattr(serve, "why_torch_has_no_gpu", lambda: "")
    (tmp_path / "triton" / "backends" / "tensorrt").mkdir(parents=True)
    folder = shutil.move(bundle, tmp_path / 'a "quoted" \\ földer')
    (folder / "model.plan").touch()

    def written(flavour, **options):
        record = json.loads((fixtures / "engine_v1.json").read_text()) | {"flavour": flavour}
        (folder / "engine.json").write_text(json.dumps(record))
        triton = Installation(tmp_path / "triton" / "bin" / "tritonserver")
        deployment = serve.plan_deployment(
            Bundle.open(folder), serve.ServeOptions(**options), triton
        )
        write_model(tmp_path / "models", deployment)
        model = tmp_path / "models" / "fixture"
        config = text_format.Parse((model / "config.pbtxt").read_text(), model_config.ModelConfig())
        return config, [path.name for path in (model / "1").iterdir()], folder

    return written


def test_a_tensorrt_engine_goes_to_tritons_own_backend(plan):
    config, files, _ = plan("tensorrt", gpus=[0, 1, 2, 3])
    assert (config.platform, config.max_batch_size, files) == ("tensorrt_plan", 512, ["model.plan"])
    assert list(config.instance_group[0].gpus) == [0, 1, 2, 3]
    assert config.HasField("dynamic_batching")


def test_an_rtx_engine_never_does(plan):
    config, files, folder = plan("tensorrt-rtx")
    assert (config.backend, files) == ("python", ["model.py"])
    assert config.parameters["runtime"].string_value == "torch"
    assert config.parameters["bundle"].string_value == str(folder)


def test_gpus_that_cannot_be_used_are_an_error(plan):
    with pytest.raises(HotrowError, match="ask for a GPU, but the onnxruntime runtime"):
        plan("tensorrt", gpus=[0], runtime="onnxruntime")
