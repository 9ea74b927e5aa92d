"""Exports a trained model as an ONNX graph, tables and deltas."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
import tensorflow as tf

from hotrow.bundle.delta import write_delta
from hotrow.bundle.table_files import chunk_slices, write_table_chunks
from hotrow.features.encoding.encoder import DENSE_INPUT, KEY_INPUT, Encoding
from hotrow.features.encoding.sides import CANDIDATE_INPUT, input_of_each_column
from hotrow.graph_surgery.importers.export import trace_tensorflow
from hotrow.training.dataset import OUTPUT, key_slots
from hotrow.training.dlrm import Tensors
from hotrow.training.learner import Learner
from hotrow.training.tables import Floats
from hotrow.training.trained_bundle import table_parts
from hotrow.training.vocabulary import Keys, linear_table


def _trained_tables(learner: Learner) -> Iterator[tuple[str, Keys, Floats, slice]]:
    """Yield each table's name, keys and rows, and the range of those rows in `learner.tables`."""
    vocabulary = learner.vocabulary
    for group, rows in zip(vocabulary.groups, vocabulary.rows, strict=True):
        for name, columns in table_parts(learner.model.settings, group.name).items():
            yield name, group.keys, learner.tables.values[rows, columns], rows


def served_tables(learner: Learner) -> dict[str, tuple[Keys, Floats]]:
    trained = {name: (keys, values) for name, keys, values, _ in _trained_tables(learner)}
    return trained | {table.feature.table: (table.keys, table.vectors) for table in learner.frozen}


def write_tables(learner: Learner, folder: Path) -> None:
    for name, (keys, values) in served_tables(learner).items():
        chunks = ((keys[part], values[part]) for part in chunk_slices(*values.shape))
        write_table_chunks(folder / name, chunks)


def write_deltas(learner: Learner, folder: Path) -> None:
    """Write the rows that this run has trained, as one delta folder for each table."""
    for name, keys, values, rows in _trained_tables(learner):
        trained = learner.tables.row_spaces[rows] >= 0
        write_delta(folder / name, keys[trained], values[trained])


def _input_specs(encoding: Encoding) -> list[tf.TensorSpec]:
    ids, numbers = map(Counter, input_of_each_column(encoding).values())
    keys = ids | Counter({bag.input: bag.length for bag in encoding.bag_columns})
    return [
        tf.TensorSpec((None,) if name == CANDIDATE_INPUT else (None, width), dtype, name)
        for widths, dtype in ((keys, encoding.key_type), (numbers, tf.float32))
        for name, width in widths.items()
    ]


def _runs(inputs: Tensors, places: Sequence[tuple[str, str]]) -> Iterator[tuple[tf.Tensor, str]]:
    """`places` has the input and the table of each column. Yield each run of equal ones.

    A run never spans the two sides of a ranking model, so the shared side can be computed once.
    """
    taken = Counter[str]()
    for (name, table), run in itertools.groupby(places):
        first, count = taken[name], len(list(run))
        taken[name] += count
        matrix = inputs[name] if name != CANDIDATE_INPUT else tf.expand_dims(inputs[name], 1)
        yield matrix if count == matrix.shape[1] else matrix[:, first : first + count], table


def _side_by_side(parts: list[tf.Tensor]) -> tf.Tensor:
    return parts[0] if len(parts) == 1 else tf.concat(parts, axis=1)


def trace(learner: Learner, deep_share: float) -> onnx.ModelProto:
    """Trace the model to ONNX. Each table is an input of the graph, indexed directly by keys."""
    model, slots = learner.model, key_slots(learner.model.encoding)
    owners, specs = input_of_each_column(model.encoding), _input_specs(model.encoding)
    for name, (_, values) in served_tables(learner).items():
        specs.append(tf.TensorSpec((None, values.shape[1]), tf.float32, name))
    table_of = {slot: group.name for group in learner.vocabulary.groups for slot in group.slots}
    weights = {name: w.numpy() for name, w in model.unpack(tf.constant(learner.weights)).items()}

    def score(*tensors: tf.Tensor) -> tf.Tensor:
        inputs = {spec.name: tensor for spec, tensor in zip(specs, tensors, strict=True)}

        def lookup(name: str, linear: bool) -> tf.Tensor:
            tables = [table_of[slot] for slot in range(slots[name].start, slots[name].stop)]
            places = list(zip(owners.get(name, [name] * len(tables)), tables, strict=True))
            return _side_by_side(
                [
                    tf.gather(inputs[linear_table(table) if linear else table], keys)
                    for keys, table in _runs(inputs, places)
                ]
            )

        features = dict(inputs)
        if numbers := [(owner, "") for owner in owners[DENSE_INPUT]]:
            features[DENSE_INPUT] = _side_by_side([part for part, _ in _runs(inputs, numbers)])
        for frozen in model.settings.frozen:
            owner = owners[KEY_INPUT][frozen.slot]
            column = owners[KEY_INPUT][: frozen.slot].count(owner)
            keys = inputs[owner] if owner == CANDIDATE_INPUT else inputs[owner][:, column]
            features[frozen.table] = tf.gather(inputs[frozen.table], keys)
        logits, *linear = model.logits(weights, features, lookup)
        if linear:
            logits = logits * deep_share + linear[0] * (1 - deep_share)
        return tf.sigmoid(logits)

    return trace_tensorflow(score, specs, OUTPUT)
