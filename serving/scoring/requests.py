"""Scores the rows of a file with a loaded model, which may take its shared inputs only once."""

from collections.abc import Callable

from hotrow.bundle.shared_rows import requests_of
from hotrow.bundle.signature import Arrays, Signature, join_batches
from hotrow.serving.runtimes.base import Runtime


def predicting_rows(model: Runtime, signature: Signature) -> Callable[[Arrays], Arrays]:
    if not signature.shared:
        return model.predict

    def predict(rows: Arrays) -> Arrays:
        requests = requests_of(signature, rows)
        return join_batches(model.predict_many(requests)) if requests else signature.empty_outputs()

    return predict
