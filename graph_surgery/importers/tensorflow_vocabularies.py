"""Reads a TensorFlow model's lookup tables, whose contents are not part of its graph."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.importers.tensorflow_graph import FrozenGraph, skip_identities
from hotrow.graph_surgery.importers.tensorflow_strings import fingerprints

Vocabularies = dict[str, tuple[NDArray[np.int64], NDArray[np.int64]]]
"""The ids and their numbers, by the name of the table's operator. A string is its fingerprint."""
_FIND = "LookupTableFindV2"
_EXAMPLES = 128
# No table has this row, so it reads as zeros.
_NO_ROW = 2**31 - 1


def table_handles(function: Any, tf: Any) -> dict[str, Any]:
    """Return the resources that a concrete function uses, by the names of their placeholders."""
    captures = function.graph.captures
    return {each.op.name: handle for handle, each in captures if handle.dtype == tf.resource}


def _nearest(tensors: Any, is_wanted: Any) -> list[Any]:
    """Walk back from `tensors`, and list the first wanted operator on each path."""
    found, seen, pending = [], set(), [tensor.op for tensor in tensors]
    while pending:
        if (op := pending.pop()).name in seen:
            continue
        seen.add(op.name)
        if is_wanted(op):
            found.append(op)
        else:
            pending += [tensor.op for tensor in op.inputs]
    return found


def give_refused_ids_no_row(frozen: FrozenGraph) -> None:
    """With num_oov_indices=0, Keras numbers an unknown id -1 and fails an assertion.

    ONNX has no assertions, and would read -1 as the table's last row, which is another id's.
    """
    with frozen:
        for message in frozen.operators("StringFormat"):
            if b"num_oov_indices=0" not in message.get_attr("template"):
                continue
            positions = message.inputs[0].op.inputs[1:]
            for find in _nearest(positions, lambda op: op.type == _FIND):
                no_row = frozen.tf.constant(_NO_ROW, find.outputs[0].dtype)
                copy = frozen.copy(find, [*find.inputs[:2], no_row])
                frozen.replace(find.outputs[0], copy.outputs[0])


def _export(find: Any, handles: dict[str, Any], tf: Any) -> tuple[Any, Any]:
    table = skip_identities(find.inputs[0]).op.name
    id_type, number_type = find.inputs[1].dtype, find.outputs[0].dtype
    if table not in handles or not number_type.is_integer:
        raise HotrowError(
            f"{find.name}: expected a vocabulary that is saved with the model and gives integers"
        )
    with tf.init_scope():
        ids, numbers = tf.raw_ops.LookupTableExportV2(
            table_handle=handles[table], Tkeys=id_type, Tvalues=number_type
        )
    order = np.argsort(numbers.numpy(), kind="stable")
    return ids.numpy()[order], numbers.numpy()[order].astype(np.int64)


def _some_words(words: Any) -> list[str]:
    chosen = words[:: max(1, len(words) // _EXAMPLES)][:_EXAMPLES]
    return [word.decode(errors="replace") for word in chosen]


def read_vocabularies(
    frozen: FrozenGraph, handles: dict[str, Any]
) -> tuple[Vocabularies, dict[int, list[str]]]:
    """Return the vocabularies, and some known strings for each input, by its position."""
    vocabularies: Vocabularies = {}
    examples: dict[int, list[str]] = {}
    for find in frozen.operators(_FIND):
        ids, numbers = _export(find, handles, frozen.tf)
        if ids.dtype == object:
            for given in _nearest(find.inputs[1:2], lambda op: op.type == "Placeholder"):
                if given.outputs[0].dtype == frozen.tf.string:
                    position = frozen.inputs.index(given.outputs[0].name)
                    examples.setdefault(position, []).extend(_some_words(ids))
            ids = fingerprints(ids)
            if len(np.unique(ids)) < len(ids):
                raise HotrowError(f"{find.name}: two of its strings have the same fingerprint")
        vocabularies[skip_identities(find.inputs[0]).op.name] = ids.astype(np.int64), numbers
    with frozen:
        for size in frozen.operators("LookupTableSizeV2"):
            if vocabulary := vocabularies.get(skip_identities(size.inputs[0]).op.name):
                frozen.replace(size.outputs[0], frozen.tf.constant(len(vocabulary[0]), "int64"))
    return vocabularies, examples
