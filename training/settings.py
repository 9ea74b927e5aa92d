"""The model's hyperparameters, and their presets."""

from dataclasses import dataclass

CHECKPOINT_SECONDS = 120.0
SHAPE_SETTINGS = ("width", "linear_term", "fallback", "table_per_feature")
"""The options that determine the shapes of the weights, and so cannot change after training."""
_STEPS_PER_EPOCH, _SMALLEST_BATCH, _LARGEST_BATCH = 400, 128, 2048


@dataclass(frozen=True)
class FrozenFeature:
    table: str
    slot: int
    """The position, among the id columns, of the one that indexes this table."""
    width: int
    length: float
    """The vectors' root-mean-square norm. The model divides by it, so their scale is irrelevant."""


@dataclass(frozen=True)
class Settings:
    width: int
    bottom_layers: tuple[int, ...]
    """The sizes of the hidden layers. A last layer of size `width` follows them."""
    top_layers: tuple[int, ...]
    """The sizes of the hidden layers. The logit follows them."""
    linear_term: bool
    """Whether to blend in a linear model. Its weights for ids are in a second table of width 1."""
    fallback: bool = True
    """Whether each column learns an out-of-vocabulary row, for all its rare and unseen ids."""
    table_per_feature: bool = False
    frozen: tuple[FrozenFeature, ...] = ()
    batch_size: int | None = None
    """The global batch size, over all devices. By default it grows with the log."""
    max_epochs: int = 30
    patience: int = 3
    """Training stops after this many epochs without a better validation loss."""
    min_count: int = 2
    """An id that occurs fewer times than this gets no row, as if it had never been seen."""
    dense_learning_rate: float = 2e-3
    table_learning_rate: float = 0.015
    linear_learning_rate: float = 0.35
    regularisation: float = 1.0
    """A factor on every L2 penalty."""
    dropout: float = 0.5
    seed: int = 0

    @property
    def row_width(self) -> int:
        return self.width + 1 if self.linear_term else self.width

    def batch_for(self, rows: int) -> int:
        """By default, a power of two that gives a few hundred steps an epoch, within limits."""
        if self.batch_size:
            return self.batch_size
        power_of_two = 2 ** (rows // _STEPS_PER_EPOCH).bit_length()
        return min(max(power_of_two, _SMALLEST_BATCH), _LARGEST_BATCH)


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
