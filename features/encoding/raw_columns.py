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


def _sources(encoding: Encoding) -> dict[str, list[Source]]:
    """Return the sources of each of the graph's inputs."""
    from hotrow.features.readers.ids import column_seed  # This loads Numba.

    def seed(column: str) -> int:
        return column_seed(encoding.key_space(column))

    sources = {
        bag.input: [Source(input=bag.name.lower(), function="log_bag", seed=seed(bag.name))]
        for bag in encoding.bag_columns
    }
    sources[KEY_INPUT] = [
        Source(input=name.lower(), function="log_id", seed=seed(name))
        for name in encoding.id_columns
    ]
    sources[DENSE_INPUT] = [
        Source(
            input=column.name.lower(),
            function="standardise",
            mean=column.mean,
            deviation=column.deviation,
            limit=MOST_DEVIATIONS if encoding.format_version > 1 else None,
            missing=column.missing_input,
        )
        for column in encoding.dense_columns
    ]
    return sources


def _raw_spec(source: Source) -> TensorSpec:
    return TensorSpec(
        name=source.input,
        dtype="float64" if source.function == "standardise" else "string",
        shape=[DYNAMIC, DYNAMIC if source.function == "log_bag" else 1],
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
    if manifest.shared or manifest.items:
        raise HotrowError(
            f"{bundle.folder}: a model with shared inputs or a catalogue cannot take raw columns"
        )
    sources = _sources(encoding)
    encoded = [
        EncodedInput(name=spec.name, dtype=spec.dtype, shape=spec.shape, sources=sources[spec.name])
        for spec in manifest.inputs
    ]
    inputs = [_raw_spec(source) for each in encoded for source in each.sources]
    changes = {"inputs": inputs, "encoded_inputs": encoded}
    return replace(bundle, manifest=manifest.model_copy(update=changes))
