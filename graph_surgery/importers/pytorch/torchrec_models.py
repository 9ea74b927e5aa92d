"""Lets TorchRec's modules be traced: a tensor for each feature, and quantised tables unpacked."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torchrec.distributed.types import ShardedModule
from torchrec.models.dlrm import InteractionArch
from torchrec.modules.embedding_configs import DataType
from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection
from torchrec.quant import embedding_modules as quantised
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor

from hotrow.bundle.narrow_rows import NarrowRows, RowFormat, TableRows
from hotrow.bundle.request_forms import LENGTHS, VALUES, WEIGHTS
from hotrow.bundle.table_files import chunk_slices, map_table, write_table_chunks
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.importers.pytorch.decompositions import offsets_of, pool_bags
from hotrow.graph_surgery.importers.pytorch.tensors import StoredTensor, WeightFolder

_CODE_BITS = {DataType.INT8: 8, DataType.INT4: 4, DataType.INT2: 2}
_FLOAT_TYPES = {DataType.FP32: torch.float32, DataType.FP16: torch.float16}
_SCALE_AND_BIAS_BYTES = 4


def jagged_tensor(parts: Mapping[str, Tensor]) -> Any:
    """`parts` has one feature's tensors, by their suffixes."""
    lengths = parts[LENGTHS]
    return JaggedTensor(parts[VALUES], parts.get(WEIGHTS), lengths, offsets_of(lengths))


def _joined(features: Mapping[str, Any]) -> dict[str, Any]:
    parts = list(features.values())
    has_weights = parts[0].weights_or_none() is not None
    return {
        "keys": list(features),
        "values": torch.cat([part.values() for part in parts]),
        "weights": torch.cat([part.weights() for part in parts]) if has_weights else None,
        "lengths": torch.cat([part.lengths() for part in parts]),
        "stride": parts[0].lengths().shape[0],
        "length_per_key": [part.values().shape[0] for part in parts],
    }


class _TracedFeatures(KeyedJaggedTensor):  # type: ignore[misc]
    """Hands out each feature's own tensors, so the joined ones leave the graph unless read."""

    def __init__(self, features: Mapping[str, Any]) -> None:
        super().__init__(**_joined(features))
        self._features = dict(features)

    def __getitem__(self, key: str) -> Any:
        return self._features[key]

    def to_dict(self, compute_offsets: bool = True) -> dict[str, Any]:
        return dict(self._features)

    def to(self, *_: Any, **__: Any) -> "_TracedFeatures":
        return self

    def permute(self, indices: Sequence[int], indices_tensor: Any = None) -> "_TracedFeatures":
        return _TracedFeatures({self._keys[at]: self[self._keys[at]] for at in indices})

    def split(self, segments: Sequence[int]) -> list["_TracedFeatures"]:
        bounds = itertools.pairwise(itertools.accumulate(segments, initial=0))
        return [self.permute(range(*bound)) for bound in bounds]


def keyed_jagged_tensor(features: Mapping[str, Any]) -> Any:
    if torch.compiler.is_exporting():
        return _TracedFeatures(features)
    return KeyedJaggedTensor(**_joined(features))


def known_buffers(model: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair the buffers that no checkpoint holds with their values, for a model made on meta."""
    for module in model.modules():
        if isinstance(module, InteractionArch) and module.triu_indices.is_meta:
            yield (
                module.triu_indices,
                torch.triu_indices(module.F + 1, module.F + 1, 1, device="cpu"),
            )


def check_not_sharded(model: nn.Module, subject: object) -> None:
    for name, module in model.named_modules():
        if isinstance(module, ShardedModule):
            raise HotrowError(
                f"{subject}: layer {name} is sharded; save it with torch.distributed.checkpoint, "
                "and convert an unsharded model on the meta device with checkpoint=FOLDER"
            )


@dataclasses.dataclass(frozen=True)
class _Codes:
    """An integer table. Slicing it gives its own codes, scales and biases in hotrow's layout.

    `parts` is the packed rows, or else the codes, the scales and the biases. A packed row is an
    FP16 scale, an FP16 bias, the codes (low bits first) and padding.
    """

    parts: Sequence[StoredTensor]
    bits: int
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.parts[0].shape[0], self.width

    @property
    def format(self) -> RowFormat:
        return RowFormat("int8" if self.bits == 8 else "int4", self.width)

    def __getitem__(self, rows: slice) -> NarrowRows:
        if len(self.parts) == 1:
            packed = self.parts[0][rows]
            codes = packed[:, _SCALE_AND_BIAS_BYTES:]
            scale, bias = packed[:, :_SCALE_AND_BIAS_BYTES].clone().view(torch.half).split(1, 1)
        else:
            codes, scale, bias = (part[rows] for part in self.parts)
        shifts = torch.arange(0, 8, self.bits, dtype=torch.uint8)
        steps = (codes[..., None] >> shifts & (1 << self.bits) - 1).flatten(1)[:, : self.width]
        return NarrowRows.of_codes(self.format, steps.numpy(), scale.numpy(), bias.numpy())


def _unpacked(name: str, config: Any, parts: Sequence[StoredTensor]) -> StoredTensor | _Codes:
    width, packed = config.embedding_dim, parts[0]
    if bits := _CODE_BITS.get(config.data_type):
        return _Codes(parts, bits, width)
    if not (dtype := _FLOAT_TYPES.get(config.data_type)):
        raise HotrowError(f"layer {name}: table {config.name}: cannot read {config.data_type}")
    size = width * dtype.itemsize
    return StoredTensor(
        (packed.shape[0], width), dtype, lambda rows: packed[rows][:, :size].clone().view(dtype)
    )


class _Rows(nn.Embedding):
    """If it has `narrow_rows`, its weight is only a stub for the trace."""

    narrow_rows: TableRows | None = None

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return super().forward(input)
        return _look_up(self, input)


class _Bags(nn.EmbeddingBag):
    """Unlike PyTorch's layer, a quantised collection sums FP16 rows in FP32."""

    narrow_rows: TableRows | None = None

    def forward(self, input: Tensor, offsets: Any = None, per_sample_weights: Any = None) -> Tensor:
        if torch.compiler.is_exporting():
            return pool_bags(self.weight, input, offsets, per_sample_weights, self.mode)
        return nn.functional.embedding_bag(
            torch.arange(len(input)),
            _look_up(self, input).float(),
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=True,
        )


def _look_up(layer: _Rows | _Bags, ids: Tensor) -> Tensor:
    if layer.narrow_rows is None:
        return nn.functional.embedding(ids, layer.weight)
    return torch.from_numpy(layer.narrow_rows[ids.numpy()])


def _store(table: StoredTensor | _Codes, files: WeightFolder) -> tuple[Tensor, TableRows | None]:
    """Integer rows go straight into a table folder, so they are never held as floats."""
    if isinstance(table, StoredTensor):
        return files.load(table), None
    stub, folder = files.table_stub(table.shape)
    chunks = (
        (np.arange(part.start, part.stop), table[part]) for part in chunk_slices(*table.shape)
    )
    write_table_chunks(folder, chunks, storage=table.format.storage)
    return stub, map_table(folder, table.width)[1]


def _layers_and_configs(collection: Any) -> tuple[Any, list[Any]]:
    if isinstance(collection, quantised.EmbeddingBagCollection):
        return collection.embedding_bags, collection.embedding_bag_configs()
    return collection.embeddings, collection.embedding_configs()


def quantised_tables(model: nn.Module) -> dict[str, StoredTensor | _Codes]:
    """The tables of the model's quantised collections, by their weights' names."""
    paths, tables = {id(layer): path for path, layer in model.named_modules()}, {}
    for name, collection in quantised_collections(model).items():
        layers, configs = _layers_and_configs(collection)
        for config in configs:
            layer = layers[config.name]
            parts = [StoredTensor.of(getattr(each, "elem", each)) for each in layer.buffers()]
            tables[f"{paths[id(layer)]}.weight"] = _unpacked(name, config, parts)
    return tables


def quantised_collections(model: nn.Module) -> dict[str, Any]:
    kinds = (quantised.EmbeddingBagCollection, quantised.EmbeddingCollection)
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


def decode_collection(
    name: str,
    source: Any,
    values_of: Callable[[Tensor], StoredTensor],
    files: WeightFolder,
    processor: nn.Module | None,
) -> nn.Module:
    """Make the plain collection that gives a quantised one's results."""
    is_pooled = isinstance(source, quantised.EmbeddingBagCollection)
    layers, listed = _layers_and_configs(source)
    # The collection's outputs are in the order of its layers, which is not that of its configs.
    configs = sorted(listed, key=lambda config: list(layers).index(config.name))
    if source.output_dtype() != torch.float32:
        raise HotrowError(
            f"layer {name} gives {source.output_dtype()}; quantise it with output_dtype=torch.float"
        )
    unpacked = [dataclasses.replace(config, data_type=DataType.FP32) for config in configs]
    if is_pooled:
        plain = EmbeddingBagCollection(unpacked, source.is_weighted(), torch.device("meta"))
    else:
        plain = EmbeddingCollection(unpacked, torch.device("meta"), source.need_indices())
    for config in configs:
        parts = list(map(values_of, layers[config.name].buffers()))
        weight, narrow_rows = _store(_unpacked(name, config, parts), files)
        layer: Any
        if is_pooled:
            mode = plain.embedding_bags[config.name].mode
            layer = plain.embedding_bags[config.name] = _Bags.from_pretrained(weight, mode=mode)
        else:
            layer = plain.embeddings[config.name] = _Rows.from_pretrained(weight)
        layer.narrow_rows = narrow_rows
    if processor is not None:
        plain.feature_processor = processor
        plain.register_forward_pre_hook(lambda _, arguments: processor(*arguments))
    return cast(nn.Module, plain)
