"""Writes a live Keras model as a SavedModel, which keeps custom layers without their code."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hotrow.common.errors import HotrowError, require, wrapping_errors
from hotrow.graph_surgery.importers.live import Exported, check_free_axes
from hotrow.graph_surgery.importers.tensorflow_source import import_tensorflow


def _name_of(path: Sequence[str | int], kind: str) -> str:
    parts = path if path and isinstance(path[0], str) else (kind, *(path or [0]))
    return "_".join(map(str, parts))


def _as_array(value: Any) -> np.ndarray[Any, Any]:
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind in "SU" else array


def export_keras_model(
    model: Any, example_inputs: Any, folder: Path, *, free_axes: Mapping[str, Sequence[int]]
) -> Exported:
    tf, keras, subject = import_tensorflow(), require("keras", "train"), model.name
    if keras.backend.backend() != "tensorflow":
        raise HotrowError(
            f"{subject}: Keras runs on {keras.backend.backend()}; save the model as a .keras file, "
            "and convert that with KERAS_BACKEND=tensorflow"
        )
    if type(example_inputs) is tuple and len(example_inputs) == 1:
        (example_inputs,) = example_inputs  # It is the arguments of a call, and Keras takes one.
    paths = keras.tree.flatten_with_path(example_inputs) if example_inputs is not None else []
    example = {_name_of(path, "input"): _as_array(value) for path, value in paths}
    if getattr(model, "inputs", None):
        structure = getattr(model, "input", model.inputs[0])
        specs = [tf.TensorSpec(given.shape, given.dtype, given.name) for given in model.inputs]
        if len(example) == len(specs) and set(example) != {spec.name for spec in specs}:
            example = {
                spec.name: array for spec, array in zip(specs, example.values(), strict=True)
            }
    elif example:
        check_free_axes(example, free_axes)
        structure, specs = example_inputs, []
        for name, array in example.items():
            free = (0, *free_axes.get(name, ()))
            shape = [None if axis in free else size for axis, size in enumerate(array.shape)]
            # Keras computes in FP32 whatever it is given, and NumPy's default is FP64.
            dtype = tf.float32 if array.dtype == np.float64 else tf.as_dtype(array.dtype)
            specs.append(tf.TensorSpec(shape, dtype, name))
    else:
        raise HotrowError(f"{subject} has no keras.Input layers, so it needs example_inputs")

    def call(*tensors: Any) -> dict[str, Any]:
        outputs = model(keras.tree.pack_sequence_as(structure, tensors), training=False)
        named = {_name_of(path, "output"): y for path, y in keras.tree.flatten_with_path(outputs)}
        if isinstance(outputs, dict) or not getattr(model, "output_names", None):
            return named
        return dict(zip(model.output_names, named.values(), strict=True))

    if not model.built:
        raise HotrowError(f"{subject} has no weights yet; train it or load its weights first")
    with wrapping_errors(subject, "export the model"):
        archive = keras.export.ExportArchive()
        archive.track(model)
        archive.add_endpoint("serve", call, input_signature=specs)
        archive.write_out(str(folder / "model"), verbose=False)
    return Exported(folder / "model", subject, example or None, [])
