"""What to train."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FrozenFeature:
    table: str
    slot: int
    """Which of the id columns looks it up."""
    width: int
    length: float
    """Of a typical vector. The model divides by it, so the vectors' scale does not matter."""


@dataclass(frozen=True)
class Settings:
    width: int
    bottom_layers: tuple[int, ...]
    """Hidden sizes. A last layer of `width` follows."""
    top_layers: tuple[int, ...]
    """Hidden sizes. The logit follows."""
    linear_term: bool
    """Blends in a linear model, whose weight for each id is in a second table, of width 1."""
    fallback: bool = True
    """Learns a row for each column, which stands for all its rare and unseen ids."""
    table_per_feature: bool = False
    frozen: tuple[FrozenFeature, ...] = ()
    batch_size: int | None = None
    """Over all devices. By default it grows with the log."""
    max_epochs: int = 30
    patience: int = 3
    """Epochs without a better validation loss before training stops."""
    min_count: int = 2
    """Rarer ids get no row, like ids that training never saw."""
    dense_learning_rate: float = 2e-3
    table_learning_rate: float = 0.015
    linear_learning_rate: float = 0.35
    regularisation: float = 1.0
    """Scales every L2 penalty."""
    dropout: float = 0.5
    seed: int = 0

    @property
    def row_width(self) -> int:
        return self.width + self.linear_term

    def batch_for(self, rows: int) -> int:
        """A few hundred steps an epoch, until batches are large enough to keep a device busy."""
        return self.batch_size or min(max(1 << (rows // 400).bit_length(), 128), 2048)


PRESETS = {
    "small": Settings(width=16, bottom_layers=(64,), top_layers=(64, 32), linear_term=True),
    "reference": Settings(
        width=128,
        bottom_layers=(512, 256),
        top_layers=(1024, 1024, 512, 256),
        linear_term=False,
        fallback=False,
        batch_size=1024,
        dense_learning_rate=5e-4,
    ),
}
