"""The format of features.json. Its column names are in the form that `canonical_name` gives."""

from collections import Counter
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from hotrow.common.document import Document

KeyType = Literal["int64", "int32"]
Separators = Annotated[str, Field(pattern=r"^[\x01-\x7f]+$")]
LONGEST_BAG = 4096


class Label(Document):
    """Without a rule, the column holds 0 and 1."""

    name: str
    at_least: float | None = None
    equals: str | None = None

    def __str__(self) -> str:
        if self.at_least is not None:
            return f"{self.name}>={self.at_least:g}"
        return self.name if self.equals is None else f"{self.name}={self.equals}"


class DenseColumn(Document):
    name: str
    mean: float = 0.0
    deviation: Annotated[float, Field(gt=0)] = 1.0
    missing: float | None = None
    """The model's input for a missing number. Version 1 has none, and encodes it as zero is."""
    position: Annotated[int, Field(ge=0, lt=LONGEST_BAG)] | None = None
    """If the log's column holds vectors, which of their numbers this is. Each has an entry."""
    separators: Separators | None = None
    """What joins the numbers of a vector."""

    @property
    def missing_input(self) -> float:
        return -self.mean / self.deviation if self.missing is None else self.missing


class BagColumn(Document):
    name: str
    separators: Separators
    length: Annotated[int, Field(ge=1, le=LONGEST_BAG)]
    pooling: Literal["mean", "sum"]
    input: str
    """The name of the model's input."""


class Schema(Document):
    NEWEST_VERSION: ClassVar[int] = 2

    format_version: Literal[1, 2]
    key_type: KeyType
    label: Label = Label(name="LABEL")
    id_columns: list[str]
    bag_columns: list[BagColumn] = Field(default_factory=list)
    dense_columns: list[DenseColumn]
    key_spaces: dict[str, str] = Field(default_factory=dict)
    """For a column whose ids are another's, the name that its keys are made with."""
    row_ids: list[str] = Field(default_factory=list)
    """Columns that identify a row. The model does not read them."""
    candidate: str | None = None
    """For a ranking model, the column of ids that differs between the rows of a request."""
    item_columns: list[str] = Field(default_factory=list)
    """The columns that the bundle looks up by the candidate, so that a request lacks them."""

    @property
    def feature_names(self) -> list[str]:
        bags, numbers = (c.name for c in self.bag_columns), (c.name for c in self.dense_columns)
        return [*self.id_columns, *bags, *dict.fromkeys(numbers)]

    @property
    def vector_lengths(self) -> dict[str, int]:
        columns = (column for column in self.dense_columns if column.position is not None)
        return dict(Counter(column.name for column in columns))

    def key_space(self, column: str) -> str:
        return self.key_spaces.get(column, column)
