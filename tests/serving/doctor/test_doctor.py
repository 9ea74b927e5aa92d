import dataclasses
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from hotrow.bundle.bundle import Bundle
from hotrow.serving.doctor.diagnosis import diagnose
from hotrow.serving.doctor.machine import Machine, TensorRt, Torch, Triton, _find_triton
from hotrow.serving.system.gpus import Driver, Gpu, find_driver
from support.cli import hotrow, hotrow_error

VERSION = "10.16.0"  # Of the fixture's engine.
H100 = Gpu(name="H100", compute_capability="9.0")
T4 = Gpu(name="T4", compute_capability="7.5")


@pytest.fixture
def built(bundle, fixtures):
    shutil.copy(fixtures / "engine_v2.json", bundle / "engine.json")
    (bundle / "model.plan").touch()
    return Bundle.open(bundle)


def problems(bundle, **changes):
    triton = Triton(Path("tritonserver"), ["tensorrt"], VERSION)
    sound = Machine(
        Driver(13000, [H100]),
        13000,
        ["90-real"],
        Torch("2.11", "13.0"),
        TensorRt("tensorrt", VERSION),
        triton,
    )
    found = diagnose(dataclasses.replace(sound, **changes), bundle)
    return [str(diagnosis) for diagnosis in found if diagnosis.verdict == "problem"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"torch": Torch("", None, "no libcudnn")}, ["PyTorch", "no libcudnn", "reinstall"]),
        ({"driver": Driver(12040, [H100])}, ["CUDA 13.0", "CUDA 12.4", "upgrade the driver"]),
        (
            {"driver": Driver(13000, [T4])},
            ["90-real", "CUDAARCHS=75", "capability 9.0), not for T4"],
        ),
        ({"cuda_version": 0}, ["host-only", "nvcc"]),
        ({"tensorrt": TensorRt("tensorrt", "11.1.0.1")}, ["11.1.0.1", VERSION, "hotrow engine"]),
        ({"tensorrt": TensorRt("tensorrt-rtx", "1.7.1")}, ["tensorrt-rtx 1.7.1", "pip install"]),
        ({"tensorrt": TensorRt("tensorrt", "", "no plugin")}, ["no plugin", "install TensorRT"]),
        ({"triton": Triton(Path("t"), ["tensorrt"], "10.3.0")}, ["10.3.0", VERSION, "==10.3.0.*"]),
        ({"triton": Triton(Path("t"), ["tensorrt"])}, ["cannot load", "LD_LIBRARY_PATH"]),
    ],
)
def test_a_mismatch_names_both_sides_and_the_remedy(built, changes, words):
    assert problems(built) == []
    said = "\n".join(problems(built, **changes))
    assert [word for word in words if word not in said] == []


def test_ptx_serves_later_gpus_and_missing_parts_are_no_problem(built):
    assert problems(None, architectures=["80-real", "75-virtual"]) == []
    assert problems(built, driver=None, torch=None, tensorrt=None, triton=None) == []


def test_the_tensorrt_of_tritons_backend_is_the_one_that_it_links(tmp_path, monkeypatch):
    backend = tmp_path / "backends" / "tensorrt"
    backend.mkdir(parents=True)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "tritonserver").touch(0o755)
    for source, *flags in [
        ("int getInferLibVersion() { return 101302; }", "-o", tmp_path / "libnvinfer.so.10"),
        (
            "",
            "-o",
            backend / "libtriton_tensorrt.so",
            f"-L{tmp_path}",
            "-Wl,--no-as-needed",
            "-l:libnvinfer.so.10",
        ),
    ]:
        subprocess.run(["cc", "-shared", "-xc", "-", *flags], input=source, text=True, check=True)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    assert _find_triton().tensorrt_version is None
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    assert _find_triton().tensorrt_version == "10.13.2"


def test_the_command_on_this_machine(bundle, device):
    printed = hotrow("doctor", bundle)
    assert all(part in printed for part in ("driver", "CUDA", "TensorRT", "Triton", "not built"))
    if device is not None:
        assert str(find_driver().gpus[0]) in printed
    (bundle / "model.plan").touch()
    assert "found 1 problem" in hotrow_error("doctor", bundle)
