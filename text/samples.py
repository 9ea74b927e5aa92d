"""The texts that every export is checked on, and the source model's answers to them."""

from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np

from hotrow.bundle.file_names import SAMPLES
from hotrow.bundle.signature import Arrays
from hotrow.common.document import Document
from hotrow.text.answers import strings
from hotrow.text.description import Description

_TEXTS = (
    "Waterproof hiking boots, size 42",
    "A warm, funny film that I would gladly watch again.",
    "The battery died after two days and nobody answered my emails.",
    "cheap flights to lisbon in march",
    "How do I descale an espresso machine?",
    "Dull, slow and far too long.",
    "The best pan I have ever owned: nothing sticks, and it cleans up in seconds!",
    "Two sisters inherit a failing lighthouse and a ledger that neither of them can read.",
    "USB-C to HDMI adapter, 4K at 60 Hz",
    "Terrible fit, and the colour ran in the first wash.",
    "An excellent introduction to statistics for people who dislike formulas.",
    "The museum opens at nine, and",
    "Crème brûlée très réussie",
    "東京の天気は晴れです",
    "ok",
    "",
)
_PASSAGE = (
    "The ferry leaves the north pier at half past six and reaches the island in forty minutes. "
    "Tickets cost twelve euros, and bicycles travel free. In winter the service is run by the "
    "harbour council, which uses a smaller boat painted green. The island has one bakery."
)
_QUESTIONS = (
    "When does the ferry leave?",
    "How long is the crossing?",
    "How much is a ticket?",
    "What travels free?",
    "Who runs the service in winter?",
    "What colour is the smaller boat?",
    "Where does the ferry leave from?",
    "How many bakeries are there?",
)


def sample_inputs(description: Description) -> Arrays:
    if description.task == "answer":
        return {"question": strings(_QUESTIONS), "context": strings([_PASSAGE] * len(_QUESTIONS))}
    return {"text": strings(_TEXTS)}


class Samples(Document):
    """samples.json. With it, a bundle is verified with no source model and no network."""

    NEWEST_VERSION: ClassVar[int] = 1

    format_version: Literal[1]
    inputs: dict[str, list[Any]]
    outputs: dict[str, list[Any]]

    @classmethod
    def of(cls, inputs: Arrays, outputs: Arrays) -> Self:
        return cls(
            format_version=1,
            inputs={name: array.tolist() for name, array in inputs.items()},
            outputs={name: array.tolist() for name, array in outputs.items()},
        )

    @classmethod
    def arrays_in(cls, folder: Path, description: Description) -> tuple[Arrays, Arrays]:
        stored, signature = cls.read(folder / SAMPLES), description.signature
        outputs = {
            s.name: np.array(stored.outputs[s.name], s.numpy_dtype) for s in signature.outputs
        }
        return signature.conform(stored.inputs), outputs
