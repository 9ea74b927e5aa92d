import dataclasses
import logging
import re
from pathlib import Path

import pytest

from hotrow import HotrowError
from hotrow.commands.doctor import doctor
from hotrow.plugin.updates.live import LiveTable
from hotrow.serving.doctor import self_test as module
from hotrow.serving.doctor.machine import Machine, TensorRt, Triton
from hotrow.serving.doctor.samples import write_samples
from hotrow.serving.doctor.self_test import self_test
from hotrow.serving.engine import compatibility
from hotrow.serving.engine.record import EngineRecord
from hotrow.serving.runtimes.choice import open_runtime
from hotrow.serving.system.gpus import Driver, Gpu
from hotrow.serving.triton.installation import ensure_triton
from hotrow.serving.verify.checks import NARROW_TOLERANCES
from hotrow.serving.verify.comparison import compare
from support.cli import hotrow
from support.graphs import operators

BARE = Machine(None, 13000, [], None, None, None)


def report(printed):
    found = re.findall(r"^(passed|failed|not run) +(.*?): ", printed, re.M)
    return {part: verdict for verdict, part in found}


def test_without_a_gpu_it_runs_the_rest_and_names_what_it_left(tmp_path, monkeypatch, no_gpu):
    pytest.importorskip("tensorrt_rtx_bindings")
    ensure_triton()
    monkeypatch.chdir(tmp_path)
    printed = hotrow("doctor", "--self-test")
    assert report(printed) == {
        "onnxruntime runtime on the CPU": "passed",
        "hotrow's backend on the CPU": "passed",
        "an engine whose output's shape depends on the data": "not run",
        "building engines": "passed",
        "torch runtime on a GPU": "not run",
        "tensorrt runtime on a GPU": "not run",
        "tensorrt_plan on a GPU": "not run",
    }
    assert "3 passed, 0 failed, 4 not run" in printed
    assert list(tmp_path.iterdir()) == []


@pytest.mark.gpu
def test_on_a_gpu_nothing_fails():
    verdicts = report(hotrow("doctor", "--self-test"))
    assert verdicts["torch runtime on GPU 0"] == "passed"
    assert {"tensorrt runtime on GPU 0", "tensorrt_plan on GPU 0"} <= verdicts.keys()


def test_an_update_that_never_arrives_is_a_failure(monkeypatch, capsys, no_gpu):
    monkeypatch.setattr(LiveTable, "update", lambda *_: 0)
    monkeypatch.setattr(Machine, "examine", lambda: BARE)
    monkeypatch.setattr(logging, "disable", lambda _: None)
    with pytest.raises(HotrowError, match="found 1 problem"):
        doctor(self_test=True)
    printed = capsys.readouterr().out
    assert "failed   onnxruntime runtime on the CPU: ranker, after an update" in printed
    assert "not run  building engines: TensorRT is not installed" in printed
    assert "0 passed, 1 failed, 5 not run" in printed


def test_the_samples_use_each_plugin_and_fit_the_bounds_of_their_precisions(tmp_path):
    samples = write_samples(tmp_path)
    assert {"HPS_TRT", "HPS_DOT_TRT"} <= set(operators(samples[0].bundle.folder))
    for sample in samples:
        runtime = open_runtime(sample.bundle, "torch", None, sample.precision, compiles=False)
        # TensorRT may round differently, so the samples must leave room.
        bound = NARROW_TOLERANCES.get(sample.precision, 1e-4) / 2
        for _ in range(3):
            for request, expected in zip(sample.requests, sample.expected(), strict=True):
                compare(sample.name, runtime.predict(request), "reference", expected, bound)
            sample.update_rows()


def test_each_gpu_is_tried_unless_it_cannot_load_the_engine(fixtures, monkeypatch):
    gpus = [Gpu(name=f"G{each}", compute_capability=each) for each in ("9.0", "8.6", "9.0")]
    driver, tried = Driver(13000, gpus), []

    def check(_samples, part, why_not, opener, runtime, gpu):
        tried.extend([] if why_not or runtime != "tensorrt" else [(opener.__name__, gpu)])
        return f"{part}: {why_not}"

    record = EngineRecord.read(fixtures / "engine_v2.json")
    monkeypatch.setattr(compatibility, "find_driver", lambda: driver)
    monkeypatch.setattr(module, "why_no_gpu", str)
    monkeypatch.setattr(module, "build_engine", lambda *_, **__: record)
    monkeypatch.setattr(module, "_check", check)
    machine = dataclasses.replace(
        BARE,
        driver=driver,
        tensorrt=TensorRt("tensorrt", record.version),
        triton=Triton(Path("tritonserver"), ["tensorrt"], record.version),
    )
    printed = "\n".join(map(str, self_test(machine)))
    assert tried == [("_in_process", 0), ("_in_triton", 0), ("_in_process", 2), ("_in_triton", 2)]
    assert re.search(r"tensorrt_plan on GPU 1: the engine is for .* but GPU 1 is G8.6", printed)
