"""`serve` gives tensorrt_plan only an engine that its TensorRT and GPUs can load."""

import json
import os
import subprocess

import pytest

from hotrow import HotrowError
from hotrow.bundle.bundle import Bundle
from hotrow.serving.engine import compatibility
from hotrow.serving.system.gpus import Driver, Gpu
from hotrow.serving.triton.installation import Installation
from hotrow.serving.triton.repository import planning
from hotrow.serving.triton.repository.planning import Capabilities, ServeOverrides, deploy_bundle

GPUS = [Gpu(name="H200", compute_capability="9.0"), Gpu(name="A10G", compute_capability="8.6")]


@pytest.fixture
def deploy(bundle, fixtures, tmp_path, monkeypatch):
    """The engine is from TensorRT 10.16.0, for an H100. Triton links a TensorRT of `version`."""
    monkeypatch.setattr(planning, "why_no_gpu", str)
    monkeypatch.setattr(planning, "why_torch_has_no_gpu", str)
    monkeypatch.setattr(planning, "why_not_compiled", lambda *_: "there is no real GPU")
    monkeypatch.setattr(compatibility, "find_driver", lambda: Driver(13000, GPUS))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    backend = tmp_path / "backends" / "tensorrt" / "libtriton_tensorrt.so"
    backend.parent.mkdir(parents=True)
    (bundle / "model.plan").touch()

    def deployed(version, gpus, runtime="auto", **changes):
        record = json.loads((fixtures / "engine_v2.json").read_text())
        (bundle / "engine.json").write_text(
            json.dumps(record | {"version": "10.16.0.72"} | changes)
        )
        version, build = version if isinstance(version, tuple) else (version, 72)
        versions = f"int getInferLibVersion() {{ return {version}; }}"
        versions += f"int getInferLibBuildVersion() {{ return {build}; }}"
        for source, *flags in [
            (versions, tmp_path / "libnvinfer.so.10"),
            ("", backend, f"-L{tmp_path}", "-Wl,--no-as-needed", "-l:libnvinfer.so.10"),
        ]:
            command = ["cc", "-shared", "-xc", "-", "-o", *flags]
            subprocess.run(command, input=source, text=True, check=True)
        machine = Capabilities.of_this_machine(Installation(tmp_path / "bin" / "tritonserver"))
        return deploy_bundle(
            Bundle.open(bundle, ["engine"]), ServeOverrides(runtime, gpus), machine
        )

    return deployed


def test_a_matching_engine_is_served_as_a_plan(deploy):
    assert deploy(101600, [0]).executor == "tensorrt_plan"


@pytest.mark.parametrize(
    ("version", "gpus", "words"),
    [
        (101601, [0], ["10.16.0", "Triton has 10.16.1"]),
        ((101600, 2), [0], ["10.16.0.72", "Triton has 10.16.0.2"]),
        (110000, None, ["10.16.0", "Triton has 11.0.0"]),
        (101600, [0, 1], ["capability 9.0", "GPU 1 is A10G"]),
    ],
)
def test_any_other_gives_way_to_another_runtime_with_the_reason(deploy, version, gpus, words):
    deployment = deploy(version, gpus)
    assert deployment.executor == "torch"
    assert [word for word in words if word not in deployment.explain()] == []


def test_asking_for_tensorrt_fails_only_if_no_backend_could_run_the_engine(deploy):
    assert deploy(110000, [0], "tensorrt").executor == "tensorrt"  # The Python backend's.
    with pytest.raises(HotrowError, match="but GPU 1 is A10G"):
        deploy(101600, [1], "tensorrt")
    rtx = {"flavour": "tensorrt-rtx", "gpu": None}
    assert deploy(101600, [1], "tensorrt", **rtx).executor == "tensorrt"
    with pytest.raises(HotrowError, match="TensorRT-RTX does not support GPU 0, H200"):
        deploy(101600, [0], "tensorrt", **rtx)
