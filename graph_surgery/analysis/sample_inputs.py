"""Makes up seeded inputs that a model accepts, without knowing what they mean."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.request_forms import LENGTHS, VALUES, WEIGHTS, jagged_features
from hotrow.bundle.signature import DYNAMIC, Arrays, TensorSpec
from hotrow.bundle.table_files import map_table
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.analysis.id_tracing import IdTracer, Integers, KeysOfTable, Pick
from hotrow.graph_surgery.analysis.key_paths import (
    EXACT_INTEGER_LIMITS,
    floats_used_as_integers,
    id_inputs,
)
from hotrow.graph_surgery.analysis.known_items import known_items
from hotrow.graph_surgery.analysis.raw_samples import EDGE_STRINGS, raw_sample
from hotrow.graph_surgery.ir.interaction_nodes import expand_interactions
from hotrow.graph_surgery.ir.interpreter import Interpreter
from hotrow.graph_surgery.ir.nodes import all_nodes, scalar_value
from hotrow.graph_surgery.ir.protos import import_graph, read_bundle_graph

DEFAULT_ROWS = 777
Run = Callable[[Arrays], Arrays]
_FIRST_KEY_SHARE = 0.1
_MOST_JAGGED_FEATURES = 256
_LONGEST_BAG = 3
# These are long enough for the usual k of a top-k.
_LONG_AXES = (128, 1024)


def _pick_uniformly(random: np.random.Generator, counts: Integers) -> Integers:
    """A table's first key is the usual padding, so it is drawn more often, to exercise masks."""
    positions = random.integers(counts)
    return np.where(random.random(len(counts)) < _FIRST_KEY_SHARE, 0, positions)


@dataclass(frozen=True)
class _Layout:
    """The sizes of a request's free axes, and how to fill its integers that are not ids."""

    rows: int
    other_axes: int = 3
    first_axes: Mapping[str, int] = field(default_factory=dict)
    """The inputs whose first axis is not `rows` long."""
    integers: Literal["flags", "ones", "offsets"] = "flags"


def _large_ks(graph: gs.Graph) -> Iterator[int]:
    for _, node in all_nodes(graph, "TopK"):
        k = scalar_value(node.inputs[1]) if len(node.inputs) > 1 else node.attrs["k"]
        if k and k > max(_LONG_AXES):
            yield k


def _edge_ids(dtype: np.dtype[Any]) -> Sequence[int | str]:
    if dtype.hasobject:
        return EDGE_STRINGS
    if dtype.kind == "f":
        highest = EXACT_INTEGER_LIMITS[dtype.name]
        lowest = -highest
    else:
        lowest, highest = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    # A float cannot hold the odd ones, so they show a conversion through floats.
    candidates = [0, -1, -3, 1001, -1001, 2**24 + 1, -(2**40) - 1, 2**53 + 1, lowest, highest]
    return [min(max(value, lowest), highest) for value in candidates]


class InputSampler:
    """The graph's lookups must be HPS_TRT nodes, with no fused interaction."""

    def __init__(
        self,
        graph: gs.Graph,
        interpreter: Interpreter,
        specs: Sequence[TensorSpec],
        keys_of: KeysOfTable,
        choices: Mapping[str, Integers] | None = None,
    ) -> None:
        """`choices` has, for some inputs, the only values to draw."""
        self._choices = choices or {}
        self._specs = specs
        self._as_request: Callable[[Arrays], Arrays] = dict
        self._declared = {tensor.name: tensor.shape for tensor in graph.inputs}
        self._output_shapes = {tensor.name: tensor.shape or () for tensor in graph.outputs}
        self._ids = id_inputs(graph)
        self._features = jagged_features(self._declared)
        self._long_axes = sorted({*_LONG_AXES, *_large_ks(graph)})
        self._whole_floats = floats_used_as_integers(graph)
        try:
            self._tracer: IdTracer | None = IdTracer(graph, interpreter, keys_of)
        except HotrowError:  # ONNX Runtime lacks an operator on the way to the lookups.
            self._tracer = None

    @classmethod
    def for_bundle(cls, bundle: Bundle) -> Self:
        model = read_bundle_graph(bundle)
        graph = import_graph(model)
        expand_interactions(graph)

        def keys_of(table_id: int) -> Integers:
            width = bundle.manifest.tables[table_id].width
            return map_table(bundle.table_folder(table_id), width)[0]

        interpreter = Interpreter(model, bundle.graph_path)
        choices = known_items(bundle, graph, keys_of)
        sampler = cls(graph, interpreter, bundle.manifest.graph_inputs, keys_of, choices)
        sampler._as_request = lambda inputs: raw_sample(bundle.manifest, inputs)
        sampler._ids = [
            spec.name
            for spec in bundle.manifest.inputs
            if spec.name in sampler._ids or spec.dtype == "string"
        ]
        return sampler

    def draw(self, rows: int, pick: Pick | None = None) -> Arrays:
        """Draw a request in which every free first axis has `rows` entries."""
        return self._draw(_Layout(rows), pick or _pick_uniformly)

    def find_accepted(self, run: Run, rows: int) -> tuple[Arrays, Arrays]:
        """Try several layouts until `run` accepts one, and return that request and its outputs.

        If it accepts none, this raises the error that it gave for the plainest.
        """
        errors = []
        for layout in self._layouts(rows):
            inputs = self._draw(layout, _pick_uniformly)
            try:
                return inputs, self._as_declared(run(inputs))
            except HotrowError as error:
                errors.append(error)
        raise errors[0]

    def _as_declared(self, outputs: Arrays) -> Arrays:
        """ONNX Runtime leaves an empty tensor out of a concatenation, whatever its shape. So a
        request with no bags can seem to run, and only its outputs' widths show that it is invalid.
        """
        for name, array in outputs.items():
            declared = self._output_shapes.get(name, ())
            if len(declared) == array.ndim and any(
                isinstance(wanted, int) and wanted > size
                for wanted, size in zip(declared[1:], array.shape[1:], strict=True)
            ):
                raise HotrowError(f"{name} has shape {list(array.shape)}, and not {declared}")
        return outputs

    def with_edge_ids(self, run: Run, inputs: Arrays) -> Iterator[tuple[Arrays, Arrays]]:
        """Vary a request with zero, negative and extreme ids. Yield those that `run` accepts."""
        ids = {name: _edge_ids(inputs[name].dtype) for name in self._ids}
        for values in zip(*ids.values(), strict=True):
            changes = {
                name: np.full_like(inputs[name], value)
                for name, value in zip(ids, values, strict=True)
            }
            together = list(_accepted(run, [inputs | changes]))
            if together or len(changes) == 1:
                yield from together
            else:  # One input may take any id while another takes only its table's.
                yield from _accepted(run, [inputs | {name: changes[name]} for name in changes])

    def _layouts(self, rows: int) -> Iterator[_Layout]:
        yield _Layout(rows)
        yield _Layout(rows, integers="ones")
        for size in self._long_axes:
            yield _Layout(2, other_axes=size, integers="ones")
            yield _Layout(size, integers="ones")
        yield _Layout(1, integers="ones")
        # Jagged values of several features have one length, or one offset, per feature and row.
        integers = [spec.name for spec in self._specs if spec.numpy_dtype.kind in "iu"]
        axes = {self._declared[name][0] for name in integers if self._declared[name]} - {None}
        jagged = [
            name
            for name, shape in self._declared.items()
            if name in integers or (shape and shape[0] in axes)
        ]
        for features in range(1, _MOST_JAGGED_FEATURES + 1) if len(jagged) > 1 else ():
            sizes = dict.fromkeys(jagged, 2 * features)
            yield _Layout(2, first_axes=sizes, integers="ones")
            offsets = {name: 2 * features + 1 for name in integers if name not in self._ids}
            yield _Layout(2, first_axes=sizes | offsets, integers="offsets")

    def _shape_of(self, spec: TensorSpec, layout: _Layout) -> list[int]:
        first_axis_names = {shape[0] for shape in self._declared.values() if shape} - {None}
        shape = []
        for axis, size in enumerate(spec.shape):
            if size != DYNAMIC:
                shape.append(size)
            elif axis == 0:
                shape.append(layout.first_axes.get(spec.name, layout.rows))
            elif self._declared[spec.name][axis] in first_axis_names:
                shape.append(layout.rows)
            else:
                shape.append(layout.other_axes)
        return shape

    def _draw_lengths(self, layout: _Layout, random: np.random.Generator) -> Arrays:
        """Draw the lengths of each jagged feature. Some bags are empty, but never the first."""
        specs, lengths = {spec.name: spec for spec in self._specs}, {}
        for feature in self._features:
            spec = specs[feature + LENGTHS]
            if specs[feature + VALUES].shape[:1] == [DYNAMIC] and len(spec.shape) == 1:
                array = random.integers(_LONGEST_BAG + 1, size=self._shape_of(spec, layout))
                array[0] = _LONGEST_BAG
                lengths[spec.name] = array.astype(spec.dtype)
        return lengths

    def _draw(self, layout: _Layout, pick: Pick) -> Arrays:
        random = np.random.default_rng(0)
        lengths, counts = self._draw_lengths(layout, random), dict(layout.first_axes)
        for name, array in lengths.items():
            feature = name.removesuffix(LENGTHS)
            counts |= dict.fromkeys((feature + VALUES, feature + WEIGHTS), int(array.sum()))
        shapes = [self._shape_of(spec, replace(layout, first_axes=counts)) for spec in self._specs]
        sizes = [math.prod(shape) for shape in shapes]

        def as_inputs(elements: NDArray[Any]) -> Arrays:
            parts = np.split(elements, np.cumsum(sizes)[:-1])
            return {
                spec.name: part.reshape(shape).astype(spec.dtype)
                for spec, shape, part in zip(self._specs, shapes, parts, strict=True)
            } | lengths

        parts = []
        for spec, size in zip(self._specs, sizes, strict=True):
            if layout.integers == "flags" or spec.name in self._ids:
                # The first is 1, so that a batch is never all empty sequences.
                parts.append(np.append(1, random.integers(2, size=size - 1)))
            else:
                parts.append(np.ones(size, int) if layout.integers == "ones" else np.arange(size))
        elements = np.concatenate(parts)
        is_id = np.zeros(len(elements), bool)
        if self._tracer is not None:
            is_id = self._tracer.draw_ids(elements, as_inputs, random, pick)
        inputs, id_masks = as_inputs(elements), as_inputs(is_id)
        for name, array in inputs.items():
            # A float input may hold ids in some columns and dense features in the others.
            is_all_whole = name in self._whole_floats and not id_masks[name].any()
            if array.dtype.kind == "f" and not is_all_whole:
                dense = random.random(array.shape)
                inputs[name] = np.where(id_masks[name], array, dense).astype(array.dtype)
        for name, values in self._choices.items():
            array = inputs[name]
            picks = pick(random, np.full(array.size, len(values)))
            inputs[name] = values[picks].reshape(array.shape).astype(array.dtype)
        return self._as_request(inputs)


def _accepted(run: Run, requests: list[Arrays]) -> Iterator[tuple[Arrays, Arrays]]:
    for inputs in requests:
        try:
            outputs = run(inputs)
        except HotrowError:
            continue
        yield inputs, outputs


def draw_inputs(bundle: Bundle, rows: int = DEFAULT_ROWS, pick: Pick | None = None) -> Arrays:
    """Draw seeded inputs whose ids are keys of the tables that they reach."""
    return InputSampler.for_bundle(bundle).draw(rows, pick)
