"""Scores the rows of a file with a loaded model, which may take its shared inputs only once."""

import functools
from collections.abc import Callable

from hotrow.bundle.shared_rows import predict_rows
from hotrow.bundle.signature import Arrays, Signature
from hotrow.serving.runtimes.base import Runtime


def predicting_rows(model: Runtime, signature: Signature) -> Callable[[Arrays], Arrays]:
    if not signature.shared:
        return model.predict
    return functools.partial(
        predict_rows,
        signature,
        predict_many=model.predict_many,
        are_independent=signature.can_split,
    )
