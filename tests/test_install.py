"""The package outside the checkout. Installs what is committed, so commit first."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
HEAVY = {"torch", "tensorflow", "onnx", "onnxruntime", "numba", "pyarrow", "hotrow.plugin._native"}


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def test_the_command_line_starts_without_a_heavy_library():
    loaded = run(sys.executable, "-c", "import sys, hotrow.cli; print(*sys.modules)").split()
    assert "typer" in loaded and not HEAVY & set(loaded)


@pytest.mark.parametrize(
    ("module", "extra", "arguments"),
    [
        ("tensorflow", "train", ["train", "log.tsv", "--out", "b"]),
        ("torch", "torch", ["score", "log.tsv", "--bundle=bundle", "--runtime=torch", "--out=o"]),
        ("tensorrt_rtx_bindings", "rtx", ["engine", "bundle"]),
        ("matplotlib", "bench", ["bench", "host"]),
        ("transformers", "text", ["text", "export", "none", "--out", "b"]),
    ],
)
def test_a_missing_extra_names_the_install_command(bundle, tmp_path, module, extra, arguments):
    (tmp_path / "log.tsv").write_text("1" + "\t1" * 39 + "\n")
    hidden = f"import sys; sys.modules[{module!r}] = sys.modules['tensorrt'] = None"
    command = [sys.executable, "-c", f"{hidden}; from hotrow.cli import main; main()", *arguments]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert f"pip install '.[{extra}]'" in said and "Traceback" not in said, said


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("origin", "hides_nvcc"), [("wheel", False), ("sdist", True), ("git", True)]
)
def test_the_demo_runs_from(origin, hides_nvcc, tmp_path):
    folders = os.environ["PATH"].split(":")
    path = [folder for folder in folders if not (hides_nvcc and Path(folder, "nvcc").exists())]
    variables = {k: v for k, v in os.environ.items() if not (hides_nvcc and k.startswith("CUDA"))}
    outside = {"cwd": tmp_path, "env": variables | {"PATH": ":".join(path)}}
    run("git", "clone", ROOT, tmp_path / "clone")
    requirement = f"hotrow[demo] @ git+file://localhost{tmp_path / 'clone'}"
    if origin != "git":
        run(sys.executable, "-m", "build", f"--{origin}", "--outdir=dist", "clone", **outside)
        shutil.rmtree(tmp_path / "clone")
        requirement = f"{next((tmp_path / 'dist').iterdir())}[demo]"
    run(sys.executable, "-m", "venv", environment := tmp_path / "environment")
    try:
        run(environment / "bin" / "pip", "install", "--no-compile", requirement, **outside)
        assert "stopped Triton" in run(environment / "bin" / "hotrow", "demo", **outside)
        has_cuda = shutil.which("nvcc", path=":".join(path)) is not None
        doctor = [environment / "bin" / "hotrow", "doctor"]
        said = subprocess.run(doctor, capture_output=True, text=True, **outside).stdout
        assert ("built with CUDA" if has_cuda else "built host-only") in said
    finally:
        shutil.rmtree(environment)  # It takes gigabytes.
    metrics = json.loads((tmp_path / "build" / "demo" / "dlrm" / "metrics.json").read_text())
    assert metrics["test_auc"] > 0.7
