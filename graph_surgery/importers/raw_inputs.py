"""Records, in an imported ONNX model, which of its inputs now hold hashes of what callers send."""

from pathlib import Path
from typing import Self

import onnx
from pydantic import Field

from hotrow.bundle.encoded_inputs import EncodedInput, Source
from hotrow.bundle.signature import DataType, Signature, TensorSpec
from hotrow.common.document import Document
from hotrow.common.errors import HotrowError

_METADATA_KEY = "hotrow.raw_inputs"


class RawInput(Document):
    dtype: DataType
    sources: list[Source]
    """With several, the graph's input has one more axis, with a place for each."""
    examples: list[str]


class RawInputs(Document):
    by_name: dict[str, RawInput] = Field(default_factory=dict)

    @classmethod
    def of(cls, model: onnx.ModelProto, path: Path, item_key: str | None) -> Self:
        texts = [entry.value for entry in model.metadata_props if entry.key == _METADATA_KEY]
        found = cls.parse(texts[0], path) if texts else cls()
        if item_key in found.by_name:
            raise HotrowError(
                f"--item-key: the model hashes {item_key}, but a catalogue needs plain integer ids"
            )
        return found

    def record_in(self, model: onnx.ModelProto) -> None:
        if self.by_name:
            model.metadata_props.add(key=_METADATA_KEY, value=self.model_dump_json())

    def for_callers(self, signature: Signature) -> tuple[Signature, list[EncodedInput]]:
        """Turn the graph's signature into the callers', and say how the one's inputs are made."""
        if not self.by_name:
            return signature, []
        if lacking := self.by_name.keys() - {spec.name for spec in signature.inputs}:
            raise HotrowError(f"--items: the model hashes {min(lacking)}, so callers must send it")
        inputs: list[TensorSpec] = []
        encoded = []
        for spec in signature.inputs:
            if (raw := self.by_name.get(spec.name)) is None:
                inputs.append(spec)
                encoded.append(EncodedInput(**dict(spec)))
                continue
            shape = spec.shape[:-1] if len(raw.sources) > 1 else spec.shape
            inputs.append(spec.model_copy(update={"dtype": raw.dtype, "shape": shape}))
            encoded.append(EncodedInput(**dict(spec), sources=raw.sources, examples=raw.examples))
        return signature.model_copy(update={"inputs": inputs}), encoded

    def describe(self) -> str:
        if not self.by_name:
            return ""
        return (
            f"the server hashes {', '.join(self.by_name)} into keys; TensorRT cannot, so this "
            "bundle runs under the torch and onnxruntime runtimes"
        )
