"""Reads a model of a Triton repository made for HPS, and the settings that its bundle keeps."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import triton_to_np_dtype

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import CONFIG
from hotrow.bundle.signature import DYNAMIC, TensorSpec
from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import HpsConfig
from hotrow.serving.runtimes.base import Precision
from hotrow.serving.triton.repository.settings import ServingSettings

_TRITON_CONFIG = "config.pbtxt"
_CARRIED = {
    *("name", "platform", "backend", "default_model_filename", "version_policy"),
    *("input", "output", "max_batch_size", "instance_group", "dynamic_batching"),
}
_CARRIED_BATCHING = {"preferred_batch_size", "max_queue_delay_microseconds", "default_queue_policy"}


@dataclass(frozen=True)
class HpsTritonModel:
    folder: Path
    config: Any

    @classmethod
    def all_in(cls, repository: Path) -> list[Self]:
        paths = sorted(repository.glob(f"*/{_TRITON_CONFIG}"))
        if not paths:
            raise HotrowError(
                f"{repository} has no MODEL/{_TRITON_CONFIG}, so it is not a Triton repository"
            )
        models = []
        for path in paths:
            try:
                config = text_format.Parse(
                    path.read_text("utf-8-sig"), model_config_pb2.ModelConfig()
                )
            except (text_format.ParseError, UnicodeDecodeError) as error:
                raise HotrowError(f"{path}: {error}") from None
            models.append(cls(path.parent, config))
        return models

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def kind(self) -> str:
        """The model's backend or platform. If it names neither, Triton infers it from the files."""
        kind: str = self.config.backend or self.config.platform
        if kind == "tensorrt_plan" or (not kind and any(self.folder.glob("*/model.plan"))):
            return "tensorrt"
        return kind

    @property
    def version(self) -> int:
        """The newest version that Triton served."""
        present = [int(path.name) for path in self.folder.iterdir() if path.name.isdecimal()]
        served = list(self.config.version_policy.specific.versions) or present
        return max([1, *served])

    @property
    def gpus(self) -> list[int]:
        return sorted({gpu for group in self.config.instance_group for gpu in group.gpus})

    def graph(self) -> Path:
        """Find the ONNX file beside the plan, because a plan cannot be turned back into a graph."""
        for folder in (self.folder / str(self.version), self.folder):
            found = list(folder.glob("*.onnx"))
            if len(found) == 1:
                return found[0]
        raise HotrowError(
            f"{self.folder}: cannot tell which ONNX graph its plan was built from; "
            f"give --onnx {self.name}=FILE"
        )

    def settings(self, precision: Precision) -> ServingSettings:
        config, batching = self.config, self.config.dynamic_batching
        groups = config.instance_group
        counts = [
            sum(group.count or 1 for group in groups if gpu in group.gpus or not group.gpus)
            for gpu in self.gpus or [0]
        ]
        values = {
            "format_version": 1,
            "name": self.name,
            "version": self.version,
            "precision": precision,
            "instances": max(*counts, 1),
            "max_batch": config.max_batch_size,
            "dynamic_batching": config.HasField("dynamic_batching"),
            "queue_delay_us": batching.max_queue_delay_microseconds,
            "preferred_batch_sizes": list(batching.preferred_batch_size),
            "max_queue": batching.default_queue_policy.max_queue_size or None,
        }
        return ServingSettings.parse(json.dumps(values), self.folder / _TRITON_CONFIG)

    def not_carried(self) -> Iterator[str]:
        """Yield the settings of config.pbtxt that the bundle does not keep."""
        batching = self.config.dynamic_batching
        for prefix, section, carried in (
            ("", self.config, _CARRIED),
            ("dynamic_batching.", batching, _CARRIED_BATCHING),
            ("default_queue_policy.", batching.default_queue_policy, {"max_queue_size"}),
        ):
            for field, _ in section.ListFields():
                if field.name not in carried:
                    yield prefix + field.name

    def check_interface(self, bundle: Bundle) -> None:
        """Check that the bundle takes the names, types and shapes that callers already send."""
        manifest, path = bundle.manifest, self.folder / _TRITON_CONFIG
        if self.config.max_batch_size and not manifest.is_batched:
            raise HotrowError(
                f"{path} sets max_batch_size, but the graph is not proved safe to batch: "
                f"{manifest.why_unbatched}. If its rows are independent, pass --independent-rows"
            )
        leading = [DYNAMIC] if self.config.max_batch_size else []
        for declared, specs in (
            (self.config.input, manifest.inputs),
            (self.config.output, manifest.outputs),
        ):
            for tensor in declared:
                kind = model_config_pb2.DataType.Name(tensor.data_type).removeprefix("TYPE_")
                dtype = np.dtype(triton_to_np_dtype(kind) or object).name
                shape = [*leading, *tensor.dims]
                if not any(_accepts(spec, tensor.name, dtype, shape) for spec in specs):
                    listed = ", ".join(f"{spec.name} {spec.dtype} {spec.shape}" for spec in specs)
                    raise HotrowError(
                        f"{path}: found {tensor.name} {dtype} {shape}, "
                        f"expected one of the graph's: {listed}"
                    )

    def copy_gpus_to(self, folder: Path) -> None:
        """Write the GPUs of the model's instance groups into the hps.json of its bundle."""
        if self.gpus:
            config = HpsConfig.read(folder / CONFIG)
            entry = config.models[0].model_copy(update={"deployed_device_list": self.gpus})
            config.model_copy(update={"models": [entry]}).write(folder / CONFIG)


def _accepts(spec: TensorSpec, name: str, dtype: str, shape: list[int]) -> bool:
    return (spec.name, spec.dtype, len(spec.shape)) == (name, dtype, len(shape)) and all(
        ours in (DYNAMIC, theirs) for ours, theirs in zip(spec.shape, shape, strict=True)
    )
