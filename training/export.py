"""Exports a trained model as an ONNX graph, tables and deltas."""

from collections.abc import Iterator
from pathlib import Path

import onnx
import tensorflow as tf

from hotrow.bundle.delta import write_delta
from hotrow.bundle.table_files import chunk_slices, write_table_chunks
from hotrow.features.encoding.encoder import DENSE_INPUT, KEY_INPUT
from hotrow.graph_surgery.importers.export import trace_tensorflow
from hotrow.training.dataset import OUTPUT, key_slots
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


def trace(learner: Learner, deep_share: float) -> onnx.ModelProto:
    """Trace the model to ONNX. Each table is an input of the graph, indexed directly by keys."""
    model, slots = learner.model, key_slots(learner.model.encoding)
    specs = [
        tf.TensorSpec((None, place.stop - place.start), model.encoding.key_type, name)
        for name, place in slots.items()
    ]
    if numbers := len(model.encoding.dense_columns):
        specs.append(tf.TensorSpec((None, numbers), tf.float32, DENSE_INPUT))
    for name, (_, values) in served_tables(learner).items():
        specs.append(tf.TensorSpec((None, values.shape[1]), tf.float32, name))
    table_of = {slot: group.name for group in learner.vocabulary.groups for slot in group.slots}
    weights = {name: w.numpy() for name, w in model.unpack(tf.constant(learner.weights)).items()}

    def score(*tensors: tf.Tensor) -> tf.Tensor:
        inputs = {spec.name: tensor for spec, tensor in zip(specs, tensors, strict=True)}

        def lookup(name: str, linear: bool) -> tf.Tensor:
            names = [table_of[slot] for slot in range(slots[name].start, slots[name].stop)]
            tables = [inputs[linear_table(table) if linear else table] for table in names]
            if len(set(names)) == 1:
                return tf.gather(tables[0], inputs[name])
            columns = [tf.gather(t, inputs[name][:, n : n + 1]) for n, t in enumerate(tables)]
            return tf.concat(columns, axis=1)

        for frozen in model.settings.frozen:
            inputs[frozen.table] = tf.gather(
                inputs[frozen.table], inputs[KEY_INPUT][:, frozen.slot]
            )
        logits, *linear = model.logits(weights, inputs, lookup)
        if linear:
            logits = logits * deep_share + linear[0] * (1 - deep_share)
        return tf.sigmoid(logits)

    return trace_tensorflow(score, specs, OUTPUT)
