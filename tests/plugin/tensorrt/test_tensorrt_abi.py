"""Native programs that meet the plugin as TensorRT does."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import hotrow
from support.tables import DEFAULT, make_case

NATIVE = Path(__file__).with_name("native")
OUR_HEADERS = f"-I{Path(__file__).parents[3] / 'plugin'}"
ROOT = os.environ.get("TensorRT_ROOT")  # noqa: SIM112 (CMake's spelling)
REAL_HEADERS = [f"-isystem={ROOT}/include", "-DWITH_TENSORRT_HEADERS"] if ROOT else []

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def compile_program(source, folder, *flags):
    program = folder / "program"
    command = [
        "nvcc",
        "-std=c++17",
        "-w",
        OUR_HEADERS,
        *flags,
        NATIVE / source,
        "-ldl",
        "-o",
        program,
    ]
    subprocess.run(command, check=True)
    return program


def recorded_abi():
    lines = (NATIVE / "recorded_abi.txt").read_text().splitlines()
    return [line for line in lines if not line.startswith("#")]


def printed_abi(folder, *flags):
    program = compile_program("print_abi.cpp", folder, *flags)
    return subprocess.check_output([program], text=True).splitlines()


def test_our_declarations_match_the_record(tmp_path):
    assert printed_abi(tmp_path) == recorded_abi()


@pytest.mark.skipif(
    not REAL_HEADERS, reason="set TensorRT_ROOT to a folder with TensorRT's include/"
)
def test_the_real_headers_match_the_record(tmp_path):
    *common, in_10, in_11 = recorded_abi()
    assert printed_abi(tmp_path, *REAL_HEADERS) in ([*common, in_10], [*common, in_11])


def drive(folder, mode):
    small, large = np.arange(-2000, 2000, 2), np.arange(1, 2001) << 33
    case = make_case(folder, keys=np.concatenate([small, large]), init_ec=False)
    arguments = [
        hotrow.plugin.library_path(),
        case.config,
        folder / "table",
        "16",
        str(DEFAULT),
        mode,
    ]
    done = subprocess.run(
        [compile_program("drive_plugin.cu", folder, *REAL_HEADERS), *arguments],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, "passed\n"), done.stderr
    return done.stderr


def test_without_a_gpu_the_plugin_loads_and_then_fails_with_a_cause(tmp_path, no_gpu):
    logged = drive(tmp_path, "cpu")
    assert "HPS_TRT: no usable GPU" in logged or "built without CUDA" in logged


@pytest.mark.gpu
def test_the_whole_life_of_the_plugins_on_a_gpu(tmp_path):
    (logged,) = drive(tmp_path, "gpu").splitlines()
    assert logged.endswith("HPS_TRT: found 5 weights, expected 6, one for each key")
