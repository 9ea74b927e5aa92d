"""text.json describes a text bundle's task. This module must also import under NumPy 1."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field

from hotrow.bundle.file_names import TEXT
from hotrow.bundle.signature import DYNAMIC, DataType, Signature, TensorSpec
from hotrow.common.document import Document

Task = Literal["embed", "classify", "answer", "generate"]
IDS, MASK, TYPES = "input_ids", "attention_mask", "token_type_ids"
POOLED, OFFSETS, NEW_IDS = "sentence_embedding", "offsets", "new_ids"
MAX_WINDOWS = 32
_Positive = Annotated[int, Field(ge=1, lt=2**31)]


def _spec(name: str, dtype: DataType, *sizes: int) -> TensorSpec:
    return TensorSpec(name=name, dtype=dtype, shape=[DYNAMIC, *sizes])


class Description(Document):
    NEWEST_VERSION: ClassVar[int] = 1

    format_version: Literal[1]
    task: Task
    source: str
    max_tokens: _Positive
    """The limit for a text, for a question with one window, or for a prompt with its completion."""
    pad_id: int
    truncation_side: Literal["left", "right"] = "right"
    has_token_types: bool = False
    is_int8: bool = False
    prefix: str = ""
    width: _Positive = 1
    """The width of an embedding."""
    labels: list[str] = Field(default_factory=list)
    labels_exclude_each_other: bool = True
    max_new_tokens: _Positive = 1
    start_id: int | None = None
    end_ids: list[int] = Field(default_factory=list)

    @classmethod
    def of(cls, folder: Path) -> Self | None:
        return cls.read(folder / TEXT) if (folder / TEXT).exists() else None

    @property
    def input_names(self) -> list[str]:
        return ["question", "context"] if self.task == "answer" else ["text"]

    @property
    def signature(self) -> Signature:
        """The inputs and outputs that callers see."""
        score = _spec("score", "float32", 1)
        outputs = {
            "embed": [_spec("embedding", "float32", self.width)],
            "classify": [
                score,
                _spec("label", "string", 1),
                _spec("probabilities", "float32", len(self.labels)),
            ],
            "answer": [
                score,
                _spec("answer", "string", 1),
                _spec("start", "int64", 1),
                _spec("end", "int64", 1),
            ],
            "generate": [_spec("completion", "string", 1)],
        }
        inputs = [_spec(name, "string", 1) for name in self.input_names]
        return Signature(inputs=inputs, outputs=outputs[self.task])

    @property
    def token_signature(self) -> Signature:
        """The interface of the middle step. It is the graph's own, except in generation."""
        axes = (DYNAMIC, DYNAMIC) if self.task == "answer" else (DYNAMIC,)
        names = (IDS, MASK, TYPES) if self.has_token_types else (IDS, MASK)
        outputs = {
            "embed": [_spec(POOLED, "float32", self.width)],
            "classify": [_spec("logits", "float32", len(self.labels))],
            "answer": [_spec(f"{end}_logits", "float32", *axes) for end in ("start", "end")],
            "generate": [_spec(NEW_IDS, "int64", self.max_new_tokens)],
        }
        return Signature(
            inputs=[_spec(n, "int64", *axes) for n in names], outputs=outputs[self.task]
        )

    @property
    def side_inputs(self) -> list[TensorSpec]:
        """The tensors that go straight from the tokeniser to post-processing."""
        return [_spec(OFFSETS, "int64", DYNAMIC, DYNAMIC, 2)] if self.task == "answer" else []

    @property
    def axes(self) -> dict[str, tuple[int, int, int]]:
        """The minimum, optimal and maximum size of each dynamic axis, other than the batch."""
        tokens = (1, min(64, self.max_tokens), self.max_tokens)
        further = {"answer": {"windows": (1, 1, MAX_WINDOWS)}, "generate": {"past": tokens}}
        return {"tokens": tokens, **further.get(self.task, {})}
