"""Builds the request for one user's candidates, and sorts the candidates by its reply."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hotrow.bundle.items import ITEM_FOUND, candidate_axes
from hotrow.bundle.outputs import Outputs
from hotrow.bundle.request_forms import LENGTHS, VALUES, WEIGHTS, jagged_features
from hotrow.bundle.signature import DYNAMIC, Arrays, TensorSpec
from hotrow.bundle.table_files import as_array
from hotrow.client.served import ServedModel
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.sides import shared_side, with_only
from hotrow.features.readers.names import Header

Score = str | Callable[[Arrays], ArrayLike] | None
"""An output's name, or a function of the outputs. None stands for the first output."""


@dataclass(frozen=True)
class Ranking:
    """Candidates, best first. It unpacks as `ids, scores`."""

    ids: NDArray[Any]
    scores: NDArray[Any]
    found: NDArray[np.bool_]
    """This is False for the items that the server's catalogue lacks, which come last."""
    version: int | None = None
    """The one version of the model that scored them all, if the server tells it."""

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return iter((self.ids, self.scores))


def _columns_of(values: Any) -> dict[str, Any] | None:
    """Return the columns of a mapping, an Arrow table or a DataFrame."""
    if isinstance(values, Mapping):
        return dict(values)
    names = getattr(values, "column_names", getattr(values, "columns", None))
    return None if names is None else {name: values[name] for name in names}


def _as_ids(values: Any) -> NDArray[Any]:
    ids = as_array(values, "candidates")
    # NumPy would round large integers in a list of mixed types, or turn them into text.
    if isinstance(values, list | tuple) and ids.dtype.kind in "fUS":
        return np.array(values, object)
    return ids


def _as_input(spec: TensorSpec, values: Any) -> NDArray[Any]:
    name, dtype = f"input {spec.name}", object if spec.dtype == "string" else None
    array = as_array(values, name, dtype)
    if array.dtype == object:  # A table's column may hold lists.
        array = as_array(array.tolist(), name, dtype)
    if spec.dtype == "string":  # To a model that hashes its ids, the id 196 is the text "196".
        texts = [str(item) if isinstance(item, Integral) else item for item in array.flat]
        return np.fromiter(texts, object, array.size).reshape(array.shape)
    return array if array.size else array.astype(spec.numpy_dtype)  # An empty list has no type.


def _only_one_missing(missing: list[str]) -> str:
    if not missing:
        raise HotrowError("shared has everything that the model takes, so no candidate differs")
    if len(missing) > 1:
        raise HotrowError(
            f"shared lacks {', '.join(missing)}, but the candidates can stand for only one of "
            "them; add the others to shared, or give the candidates as a dict of columns"
        )
    return missing[0]


class RankCall:
    """The arguments of one call. `request` must come before `sort`."""

    def __init__(
        self, shared: Mapping[str, Any], candidates: Any, top_k: int | None, score: Score
    ) -> None:
        if not isinstance(shared, Mapping):
            raise HotrowError(f"shared: found {type(shared).__name__}, expected a dict")
        if top_k is not None and not (isinstance(top_k, Integral) and top_k >= 0):
            raise HotrowError(f"top_k must be a whole number, 0 or more, not {top_k!r}")
        if isinstance(candidates, set | frozenset | Iterator):
            candidates = list(candidates)
        self._shared, self._top_k, self._score = shared, top_k, score
        self._columns = _columns_of(candidates)
        columns = [candidates] if self._columns is None else list(self._columns.values())
        if not columns or any(np.isscalar(c) or not hasattr(c, "__len__") for c in columns):
            raise HotrowError("candidates: expected a list of ids, or a dict or table of columns")
        if len(lengths := {len(column) for column in columns}) > 1:
            raise HotrowError(f"candidates: found columns of the lengths {sorted(lengths)}")
        if both := sorted(shared.keys() & (self._columns or {}).keys()):
            raise HotrowError(f"{both[0]} is both in shared and in candidates")
        self.count, self._ids = len(columns[0]), columns[0]

    def is_raw(self, served: ServedModel) -> bool:
        """Tell whether the values are the raw columns of a trained model, and not its inputs."""
        given = {*self._shared, *(self._columns or ())}
        return bool(served.features) and not given & {s.name for s in served.signature.inputs}

    def request(self, served: ServedModel) -> Mapping[str, Any]:
        return self._encode(served) if self.is_raw(served) else self._shape(served)

    def _encode(self, served: ServedModel) -> Arrays:
        encoding, shared = served.encoding, Header("shared", list(map(str, self._shared)))
        columns = self._columns
        if columns is None:
            missing = [name for name in encoding.feature_names if name not in shared]
            columns = {encoding.candidate or _only_one_missing(missing): self._ids}
        if encoding.candidate is None:
            repeated = {name: [value] * self.count for name, value in self._shared.items()}
            return encoding.encode(repeated | columns)
        position = Header("candidates", list(map(str, columns))).position(encoding.candidate)
        self._ids = list(columns.values())[position]
        inputs = with_only(encoding, [encoding.candidate]).encode({encoding.candidate: self._ids})
        user = shared_side(encoding)
        values = list(self._shared.values())
        row = {name: [values[shared.position(name)]] for name in user.feature_names}
        return inputs | user.encode(row) if row else inputs

    def _shape(self, served: ServedModel) -> dict[str, Any]:
        specs = {spec.name: spec for spec in served.signature.inputs}
        jagged = jagged_features(specs)
        parts = {feature + part: feature for feature in jagged for part in (VALUES, LENGTHS)}
        lists = {*jagged, *(feature + WEIGHTS for feature in jagged)}
        names = list(dict.fromkeys(parts.get(name, name) for name in specs))
        columns = self._columns
        if unknown := [name for name in (*self._shared, *(columns or ())) if name not in names]:
            raise HotrowError(f"the model has no input {unknown[0]}, only {', '.join(names)}")
        if columns is None:
            columns = {_only_one_missing([n for n in names if n not in self._shared]): self._ids}
        key = served.item_key if served.item_key in columns else next(iter(columns))
        self._ids = columns[key]

        # Ids of shape [users, candidates] make one row of the whole request.
        is_one_row = (
            key not in lists
            and candidate_axes(specs[key].shape) == 2
            and np.ndim(self._ids) == 1
            and specs[key].shape[1] in (DYNAMIC, self.count)
        )
        rows = 1 if is_one_row else self.count
        inputs: dict[str, Any] = {}
        for name, values in columns.items():
            if name in lists:
                inputs[name] = values
                continue
            array = _as_input(specs[name], values)
            array = array[None] if is_one_row else array
            inputs[name] = array.reshape(array.shape + (1,) * (len(specs[name].shape) - array.ndim))
        for name, value in self._shared.items():
            if name in lists:
                lengths = specs[name.removesuffix(WEIGHTS) + LENGTHS]
                inputs[name] = [value] * (rows if lengths.shape[0] == DYNAMIC else 1)
                continue
            array, shape = _as_input(specs[name], value), specs[name].shape
            array = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
            if len(array) != 1 and shape[0] in (1, DYNAMIC):
                raise HotrowError(f"shared input {name}: found {len(array)} rows, expected 1")
            # A model that was not converted with --shared takes the value again in each row.
            inputs[name] = np.repeat(array, rows, axis=0) if shape[0] == DYNAMIC else array
        return inputs

    def _scores(self, outputs: Arrays) -> NDArray[Any]:
        if callable(self._score):
            label, scores = "score", np.asarray(self._score(outputs))
        else:
            name = self._score or next(iter(outputs))
            if name not in outputs:
                raise HotrowError(f"score: the model has no output {name}, only {list(outputs)}")
            label, scores = f"output {name}", outputs[name]
        if scores.size != self.count or scores.dtype.kind not in "biuf":
            raise HotrowError(
                f"{label}: found {scores.dtype} {list(scores.shape)}, expected one number for each "
                f"of the {self.count} candidates; pass as score the name of another output, or a "
                "function of the outputs"
            )
        return scores.reshape(-1)

    def sort(self, outputs: Outputs, served: ServedModel) -> Ranking:
        # Replies need not have the model's order of outputs.
        scores = self._scores({spec.name: outputs[spec.name] for spec in served.signature.outputs})
        found = outputs[ITEM_FOUND].reshape(-1) if served.item_key else np.ones(self.count, bool)
        # This sort is stable, and it puts NaN after every number.
        descending = -scores if scores.dtype.kind == "f" else ~scores
        best = np.lexsort((descending, ~found))[: self._top_k]
        return Ranking(_as_ids(self._ids)[best], scores[best], found[best], outputs.version)

    def nothing(self) -> Ranking:
        """The result for no candidates, which needs no request."""
        return Ranking(_as_ids(self._ids), np.empty(0, np.float32), np.empty(0, bool))
