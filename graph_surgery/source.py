"""The model being converted. Its large external tensors are mapped, never loaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import NDArray
from onnx import external_data_helper as external

from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.nodes import export_graph, import_graph, read_model

# Shape inference and pattern matching read the values of small constants.
_SMALL_ELEMENTS = 1 << 16


def _map_external(tensor: onnx.TensorProto, model_path: Path) -> NDArray[Any]:
    info = external.ExternalDataInfo(tensor)
    folder = model_path.absolute().parent.resolve()
    path = (folder / info.location).resolve()
    if not path.is_relative_to(folder):
        raise HotrowError(
            f"{model_path}: tensor {tensor.name}: found external data at {info.location}, "
            "expected a file inside the model's folder"
        )
    dtype, offset = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type), info.offset or 0
    needed = offset + int(np.prod(tensor.dims)) * dtype.itemsize
    found = path.stat().st_size if path.is_file() else None
    if found is None or found < needed:
        raise HotrowError(
            f"{path}: found {'no file' if found is None else f'{found} bytes'}, "
            f"expected at least {needed} bytes to hold tensor {tensor.name}"
        )
    return np.memmap(path, dtype, "r", offset, tuple(tensor.dims))


@dataclass(frozen=True)
class SourceModel:
    path: Path
    model: onnx.ModelProto
    graph: gs.Graph

    @classmethod
    def read(cls, path: Path) -> Self:
        model = read_model(path)
        mapped = {}
        for tensor in model.graph.initializer:
            if external.uses_external_data(tensor):
                values = _map_external(tensor, path)
                if values.size > _SMALL_ELEMENTS:
                    mapped[tensor.name] = values
                else:
                    tensor.CopyFrom(onnx.numpy_helper.from_array(np.array(values), tensor.name))
        try:
            graph = import_graph(onnx.shape_inference.infer_shapes(model, data_prop=True))
        except onnx.shape_inference.InferenceError as error:
            raise HotrowError(f"{path}: the graph is not valid: {error}") from None
        for name, constant in graph.tensors().items():
            if name in mapped:
                constant.values = mapped[name]
                constant.data_location = None
        return cls(path, model, graph)

    def export(self) -> onnx.ModelProto:
        """The graph as it now stands, with all its remaining weights inside."""
        model = export_graph(self.graph, self.model)
        try:
            # Subgraphs and attributes can have external data too.
            external.load_external_data_for_model(model, str(self.path.absolute().parent))
        except (onnx.checker.ValidationError, ValueError) as error:
            raise HotrowError(f"{self.path}: {error}") from None
        return model
