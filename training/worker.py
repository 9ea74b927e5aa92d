"""This process's role in distributed training, from `tf.distribute`'s TF_CONFIG variable."""

import os
from typing import Literal, Self

from pydantic import NonNegativeInt, model_validator

from hotrow.common.document import Document


class _Task(Document):
    type: Literal["chief", "worker"]
    index: NonNegativeInt


class Worker(Document):
    cluster: dict[Literal["chief", "worker"], list[str]]
    task: _Task

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        listed = len(self.cluster.get(self.task.type, []))
        if self.task.index >= listed:
            raise ValueError(
                f"task.index: found {self.task.index}, expected less than the {listed} "
                f"addresses in cluster.{self.task.type}"
            )
        return self

    @classmethod
    def from_environment(cls) -> Self:
        config = os.environ.get("TF_CONFIG", "").strip()
        if config not in ("", "{}"):
            return cls.parse(config, "TF_CONFIG")
        return cls(cluster={"worker": [""]}, task=_Task(type="worker", index=0))

    @property
    def count(self) -> int:
        return sum(map(len, self.cluster.values()))

    @property
    def number(self) -> int:
        """The worker's rank. The chief's is 0."""
        chiefs = len(self.cluster.get("chief", [])) if self.task.type == "worker" else 0
        return chiefs + self.task.index

    @property
    def is_chief(self) -> bool:
        return self.number == 0
