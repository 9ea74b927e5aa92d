"""Gives a model from `hotrow train` one input for each column of its log."""

from dataclasses import replace

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.encoded_inputs import EncodedInput, Source
from hotrow.bundle.file_names import FEATURES
from hotrow.bundle.signature import DYNAMIC, TensorSpec
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.encoder import (
    DENSE_INPUT,
    KEY_INPUT,
    MOST_DEVIATIONS,
    Encoding,
    encoding_of,
)
from hotrow.features.encoding.sides import input_of_each_column


def _sources(encoding: Encoding) -> dict[str, list[Source]]:
    """Return the sources of each of the graph's inputs."""
    from hotrow.features.readers.ids import column_seed  # This loads Numba.

    def seed(column: str) -> int:
        return column_seed(encoding.key_space(column))

    sources = {
        bag.input: [Source(input=bag.name.lower(), function="log_bag", seed=seed(bag.name))]
        for bag in encoding.bag_columns
    }
    ids = [Source(input=n.lower(), function="log_id", seed=seed(n)) for n in encoding.id_columns]
    numbers = [
        Source(
            input=column.name.lower(),
            function="standardise",
            item=column.position,
            mean=column.mean,
            deviation=column.deviation,
            limit=MOST_DEVIATIONS if encoding.format_version > 1 else None,
            missing=column.missing_input,
        )
        for column in encoding.dense_columns
    ]
    owners = input_of_each_column(encoding)
    for name, source in zip(owners[KEY_INPUT] + owners[DENSE_INPUT], ids + numbers, strict=True):
        sources.setdefault(name, []).append(source)
    return sources


def _raw_spec(source: Source, made: TensorSpec) -> TensorSpec:
    width = DYNAMIC if source.function == "log_bag" else (source.item or 0) + 1
    return TensorSpec(
        name=source.input,
        dtype="float64" if source.function == "standardise" else "string",
        shape=[made.shape[0], width][: len(made.shape)],
    )


def with_raw_columns(bundle: Bundle) -> Bundle:
    """Return the bundle as callers see it who send the log's columns. Its files do not change."""
    manifest = bundle.manifest
    if manifest.encoded_inputs:
        return bundle
    if (encoding := encoding_of(bundle)) is None:
        raise HotrowError(
            f"{bundle.folder} has no {FEATURES}, so it has no raw columns; "
            "only a model from `hotrow train` has them"
        )
    sources = _sources(encoding)
    encoded = [
        EncodedInput(name=spec.name, dtype=spec.dtype, shape=spec.shape, sources=sources[spec.name])
        for spec in manifest.inputs
    ]
    # A vector has a source for each of its numbers, and the last of them gives its width.
    inputs = {s.input: _raw_spec(s, each) for each in encoded for s in each.sources}
    shared = {source.input for name in manifest.shared for source in sources[name]}
    changes: dict[str, object] = {
        "inputs": list(inputs.values()),
        "encoded_inputs": encoded,
        "shared": [name for name in inputs if name in shared],
    }
    if items := manifest.items:
        changes["items"] = items.model_copy(update={"key": sources[items.key][0].input})
    return replace(bundle, manifest=manifest.model_copy(update=changes))
