"""What to train."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    width: int
    bottom_layers: tuple[int, ...]
    """Hidden sizes. A last layer of `width` follows."""
    top_layers: tuple[int, ...]
    """Hidden sizes. The logit follows."""
    linear_term: bool
    """Adds a weight for each id (a second table, of width 1) and each number to the logit."""
    batch_size: int
    max_epochs: int = 30
    patience: int = 3
    """Epochs without a better validation loss before training stops."""
    min_count: int = 5
    """Rarer ids get no row. They read as zeros, like ids that training never saw."""
    dense_learning_rate: float = 2e-3
    table_learning_rate: float = 0.02
    table_l2: float = 0.3
    dropout: float = 0.5
    seed: int = 0


PRESETS = {
    "small": Settings(
        width=16, bottom_layers=(64,), top_layers=(64, 32), linear_term=True, batch_size=128
    ),
    "reference": Settings(
        width=128,
        bottom_layers=(512, 256),
        top_layers=(1024, 1024, 512, 256),
        linear_term=False,
        batch_size=1024,
        dense_learning_rate=5e-4,
    ),
}
