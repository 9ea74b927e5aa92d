"""Reads the model to be converted. Its large external tensors are memory-mapped, not loaded."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import onnx
import onnx.inliner
import onnx_graphsurgeon as gs
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from hotrow.common.errors import HotrowError, require
from hotrow.graph_surgery.importers.hps_graph import HpsImport, stub_hps_nodes
from hotrow.graph_surgery.importers.tensorflow_source import TensorFlowModel, is_tensorflow_model
from hotrow.graph_surgery.ir.nodes import all_nodes
from hotrow.graph_surgery.ir.protos import graphs_in, hoist_constants, import_graph, read_model

if TYPE_CHECKING:
    from hotrow.graph_surgery.importers.pytorch.program import TorchProgram

# Shape inference and pattern matching read the values of small constants.
_SMALL_ELEMENTS = 1 << 16
_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_FIRST_OPSET = 7
_GRAPH_IN_ZIP = "__MODEL_PROTO.onnx"


def _unzip(path: Path, folder: Path) -> Path:
    try:
        with zipfile.ZipFile(path) as archive:
            if _GRAPH_IN_ZIP not in archive.namelist():
                raise HotrowError(
                    f"{path} has no {_GRAPH_IN_ZIP}, so it is not a zip from tf2onnx --large_model"
                )
            size = sum(member.file_size for member in archive.infolist())
            if size > shutil.disk_usage(folder).free:
                raise HotrowError(
                    f"{path}: {folder} has no room for its {size:,} bytes; set TMPDIR"
                )
            archive.extractall(folder)
    except (zipfile.BadZipFile, EOFError) as error:
        raise HotrowError(f"{path}: the zip is damaged: {error}") from None
    return folder / _GRAPH_IN_ZIP


def is_torch_program(path: Path) -> bool:
    return path.suffix == ".pt2" or "archive_format" in _names_in_zip(path)


def _names_in_zip(path: Path) -> set[str]:
    """List a zip's members below its top folder, which PyTorch names after the file."""
    if not path.is_file() or not _starts_as_zip(path):
        return set()
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2] for name in archive.namelist()}
    return set()


def is_distributed_checkpoint(path: Path) -> bool:
    return (path / ".metadata").is_file() or any(path.glob("*.distcp"))


def check_not_only_weights(path: Path) -> None:
    is_saved_by_torch = "data.pkl" in _names_in_zip(path) or path.suffix == ".safetensors"
    if is_saved_by_torch or is_distributed_checkpoint(path):
        raise HotrowError(
            f"{path} is a PyTorch checkpoint or TorchScript file, not a program from torch.export; "
            "call hotrow.convert(model, example_inputs, out=..., checkpoint=...) in Python, or "
            "write a .pt2 file with torch.export.save"
        )


@contextmanager
def torch_program(path: Path, checkpoint: Path | None) -> Iterator["TorchProgram"]:
    """Open a .pt2 file, to run it in PyTorch."""
    require("torch", "torch")
    from hotrow.graph_surgery.importers.pytorch.archive import read_program

    with tempfile.TemporaryDirectory(prefix="hotrow-") as scratch:
        yield read_program(path, checkpoint, (), Path(scratch) if checkpoint else None)


@contextmanager
def as_onnx(
    path: Path, checkpoint: Path | None = None, attached: Collection[str] = ()
) -> Iterator[Path]:
    """Yield an ONNX file for a model of any accepted kind. It is valid until the block ends.

    A PyTorch program takes its weights from `checkpoint`, and needs none for `attached` tables.
    """
    with tempfile.TemporaryDirectory(prefix="hotrow-") as scratch:
        if is_torch_program(path):
            require("torch", "torch")
            from hotrow.graph_surgery.importers.pytorch.archive import read_program

            program = read_program(path, checkpoint, attached, Path(scratch))
            yield program.save(program.to_onnx())
            return
        check_not_only_weights(path)
        if is_tensorflow_model(path):
            yield TensorFlowModel.load(path).write_onnx(Path(scratch))
        elif path.is_file() and _starts_as_zip(path):
            yield _unzip(path, Path(scratch))
        else:
            yield path


def _starts_as_zip(path: Path) -> bool:
    # zipfile.is_zipfile searches the file's end, where weights can hold any bytes.
    with path.open("rb") as file:
        return file.read(4) == b"PK\3\4"


def _map_external(tensor: TensorProto, model_path: Path) -> NDArray[np.uint8]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    folder, location = model_path.absolute().parent.resolve(), entries.get("location", "")
    if "\0" in location or not (path := (folder / location).resolve()).is_relative_to(folder):
        raise HotrowError(
            f"{model_path}: tensor {tensor.name}: found external data at {location!r}, "
            "expected a file inside the model's folder"
        )
    itemsize = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    size = str(math.prod(tensor.dims) * itemsize)
    if itemsize == 1:  # Types narrower than a byte are packed, so only the file knows their length.
        size = entries.get("length", size)
    place = entries.get("offset", "0"), size
    if not all(number.isdecimal() for number in place):
        raise HotrowError(
            f"{model_path}: tensor {tensor.name}: found offset and length {place}, "
            "expected whole numbers"
        )
    offset, length = map(int, place)
    if not path.is_file():
        raise HotrowError(f"{path} is missing, and it holds the data of tensor {tensor.name}")
    if path.stat().st_size < offset + length:
        raise HotrowError(
            f"{path}: found {path.stat().st_size} bytes, "
            f"expected at least {offset + length} bytes to hold tensor {tensor.name}"
        )
    return np.memmap(path, np.uint8, "r", offset, length) if length else np.empty(0, np.uint8)


def _detach_large_tensors(model: onnx.ModelProto, path: Path) -> dict[str, NDArray[Any]]:
    """Take the large tensors out of the model and return them, since shape inference copies it."""
    detached = {}
    in_attributes = [a.t for g in graphs_in(model.graph) for n in g.node for a in n.attribute]
    for position, tensor in enumerate((*model.graph.initializer, *in_attributes)):
        is_external = tensor.data_location == TensorProto.EXTERNAL
        if (
            position < len(model.graph.initializer)
            and tensor.data_type in _FLOAT_TYPES
            and math.prod(tensor.dims) > _SMALL_ELEMENTS
        ):
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            values = _map_external(tensor, path) if is_external else numpy_helper.to_array(tensor)
            detached[tensor.name] = values.view(dtype).reshape(tuple(tensor.dims))
            bare = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            tensor.CopyFrom(bare)
        elif is_external:
            tensor.raw_data = _map_external(tensor, path).tobytes()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        if tensor.name not in detached and tensor.ByteSize():
            numpy_helper.to_array(tensor)  # Fails if the data does not fit the type and shape.
    return detached


def _check_unique_names(graph: onnx.GraphProto) -> None:
    names = {value.name for value in (*graph.input, *graph.initializer)}
    for name in (name for node in graph.node for name in node.output if name):
        if name in names:
            raise ValueError(
                f"two tensors are named {name!r}; if one is an input, export it by another name"
            )
        names.add(name)


def _check_nodes(model: onnx.ModelProto) -> None:
    """Check what the passes rely on. onnx.checker is too strict for many exporters' files."""
    opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)
    if opset < _FIRST_OPSET:
        raise ValueError(f"found opset {opset}, expected {_FIRST_OPSET} or later")
    for node in (node for graph in graphs_in(model.graph) for node in graph.node):
        if not node.output:
            raise ValueError(f"node {node.name!r} has no outputs")
        if any(isinstance(name, bytes) for name in (node.name, node.op_type, *node.output)):
            raise ValueError(f"node {node.name!r} has a name that is not UTF-8")
        if not onnx.defs.has(node.op_type, opset, node.domain):
            continue
        schema, given = onnx.defs.get_schema(node.op_type, opset, node.domain), node.attribute
        required = {name for name, attribute in schema.attributes.items() if attribute.required}
        if lacking := required - {attribute.name for attribute in given}:
            raise ValueError(f"{node.op_type} node {node.name!r} lacks {', '.join(lacking)}")
        if not schema.min_input <= len(node.input) <= schema.max_input:
            raise ValueError(f"{node.op_type} node {node.name!r} has {len(node.input)} inputs")


@dataclass(frozen=True)
class SourceModel:
    model: onnx.ModelProto
    graph: gs.Graph
    """The same graph, with inferred types and shapes."""
    hps: HpsImport | None
    """Set if the graph came with HPS_TRT nodes, which are now Gathers from stub tables."""

    @classmethod
    def read(cls, path: Path, hps_config: Path | None = None) -> Self:
        model = read_model(path)
        try:
            _check_unique_names(model.graph)
            if model.functions:
                model = onnx.inliner.inline_local_functions(model, convert_version=True)
            hoist_constants(model)
            hps = stub_hps_nodes(model, path, hps_config)
            _check_nodes(model)
            detached = _detach_large_tensors(model, path)
            model = onnx.shape_inference.infer_shapes(model, data_prop=True)
            graph = import_graph(model)
        except (
            onnx.shape_inference.InferenceError,
            onnx.checker.ValidationError,
            gs.OnnxGraphSurgeonException,
            KeyError,
            TypeError,
            RuntimeError,
            ValueError,
        ) as error:
            raise HotrowError(f"{path}: the graph is not valid: {error}") from None
        for _, node in all_nodes(graph):
            for tensor in node.inputs:
                if tensor.name in detached:
                    tensor.values = detached[tensor.name]
        return cls(model, graph, hps)
