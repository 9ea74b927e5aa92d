"""Checks that every stage gives the same scores."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.nodes import INTERACTION, LOOKUP, import_graph, read_model
from hotrow.hps_config.bundle import GRAPH, Bundle
from hotrow.hps_config.signature import DYNAMIC, Arrays
from hotrow.hps_config.table import map_table
from hotrow.serving.runtimes.choice import open_runtime
from hotrow.serving.runtimes.onnxruntime import Session

CPU_TOLERANCE, GPU_TOLERANCE = 1e-5, 1e-4
_DRAWN_ROWS, _DRAWN_LENGTH = 777, 3


@dataclass(frozen=True)
class Skipped:
    stage: str
    reason: str

    def __str__(self) -> str:
        return f"{self.stage}: not run ({self.reason})"


@dataclass(frozen=True)
class Agreement:
    stage: str
    reference: str
    difference: float

    def __str__(self) -> str:
        return f"{self.stage}: within {self.difference:.1e} of {self.reference}"


def compare(
    stage: str, found: Arrays, reference: str, expected: Arrays, tolerance: float
) -> Agreement:
    """Fails past `tolerance`, which is absolute up to 1 and relative above."""
    worst = 0.0
    for name, wanted in expected.items():
        if name not in found or found[name].shape != wanted.shape:
            shape = f"shape {list(found[name].shape)}" if name in found else "no such output"
            raise HotrowError(f"{stage}: {name}: found {shape}, expected {list(wanted.shape)}")
        got, wanted = found[name].astype(np.float64), wanted.astype(np.float64)
        with np.errstate(invalid="ignore"):
            gaps = np.where(got == wanted, 0, np.abs(got - wanted) / np.maximum(1, np.abs(wanted)))
        if not (gaps <= tolerance).all():
            at = np.unravel_index(gaps.argmax(), gaps.shape)
            raise HotrowError(
                f"{stage} differs from {reference}: {name}{list(map(int, at))}: found "
                f"{got[at]:.7g}, expected {wanted[at]:.7g} within {tolerance:g}"
            )
        worst = max(worst, float(gaps.max(initial=0)))
    return Agreement(stage, reference, worst)


def _tables_reached(graph: gs.Graph) -> dict[str, set[int]]:
    """For each tensor, the tables whose keys are computed from it."""
    reached: dict[str, set[int]] = {}
    for node in reversed(graph.nodes):
        if node.op in (LOOKUP, INTERACTION):
            reached.setdefault(node.inputs[0].name, set()).add(node.attrs["table_id"])
        elif node.op != "Shape":
            tables = {table for out in node.outputs for table in reached.get(out.name, ())}
            for tensor in node.inputs:
                reached.setdefault(tensor.name, set()).update(tables)
    return reached


def draw_inputs(bundle: Bundle) -> Arrays:
    """Seeded inputs. One that feeds tables gets keys of the smallest, the likeliest to suit all."""
    manifest, random = bundle.manifest, np.random.default_rng(0)
    reached = _tables_reached(import_graph(read_model(bundle.folder / GRAPH)))
    inputs: Arrays = {}
    values: np.ndarray
    for spec in manifest.inputs:
        shape = [
            size if size != DYNAMIC else _DRAWN_LENGTH if axis else _DRAWN_ROWS
            for axis, size in enumerate(spec.shape)
        ]
        if tables := reached.get(spec.name):
            smallest = min(tables, key=lambda table_id: manifest.tables[table_id].rows)
            keys, _ = map_table(bundle.table_folder(smallest), manifest.tables[smallest].width)
            values = keys[random.integers(len(keys), size=shape)]
        else:
            values = (
                random.random(shape) if "float" in spec.dtype else random.integers(2, size=shape)
            )
        inputs[spec.name] = np.array(values, spec.dtype)
    return inputs


def run_source_model(path: Path, bundle: Bundle, inputs: Arrays) -> Arrays:
    read_model(path)
    session = Session(path, path)
    if set(session.inputs) != set(inputs):
        raise HotrowError(f"{path}: found inputs {session.inputs}, expected {list(inputs)}")
    return bundle.manifest.run_in_batches(inputs, bundle.config.max_batch_size, session.run)


def check_parity(
    bundle: Bundle, inputs: Arrays, references: dict[str, Arrays], tolerance: float | None = None
) -> Iterator[Agreement | Skipped]:
    """Hold the onnxruntime runtime to each of `references`, and the other runtimes to it."""
    scores = open_runtime(bundle, "onnxruntime", None, "fp32").predict(inputs)
    for reference, expected in references.items():
        yield compare("bundle", scores, reference, expected, tolerance or CPU_TOLERANCE)
    for name in ("torch", "tensorrt"):
        try:
            if name == "torch" and importlib.util.find_spec("torch") is None:
                raise HotrowError("PyTorch is not installed")
            runtime = open_runtime(bundle, name, None, "fp32")
        except HotrowError as error:
            yield Skipped(f"{name} runtime", str(error))
            continue
        on_cpu = runtime.device is None
        yield compare(
            f"{name} runtime on {'the CPU' if on_cpu else f'GPU {runtime.device}'}",
            runtime.predict(inputs),
            "the onnxruntime runtime",
            scores,
            tolerance or (CPU_TOLERANCE if on_cpu else GPU_TOLERANCE),
        )
