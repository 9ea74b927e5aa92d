"""The training loop: epochs with early stopping, then a pass that adds the validation rows."""

import logging
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hotrow.common.errors import HotrowError
from hotrow.common.progress import progress
from hotrow.training.checkpoint import Checkpoints, Epoch, Position
from hotrow.training.cluster import Cluster
from hotrow.training.dataset import Dataset
from hotrow.training.learner import Learner
from hotrow.training.records import RecordRange, shuffled
from hotrow.training.tables import Floats

logger = logging.getLogger(__name__)

# A Gaussian prior on the DLRM's share of the blend. It matters when validation rows are few.
_USUAL_DEEP_SHARE, _SHARE_PRIOR = 0.25, 12.0
# With epochs this long, the validation loss has so little noise that a patience of 1 is enough.
_LONG_EPOCH_ROWS = 1_000_000
# The adaptive penalties take several epochs to converge. On a short log, noise in the validation
# loss could stop training before that, so such a log gets a minimum number of epochs.
_SETTLING_EPOCHS, _SETTLING_ROWS = 6, 500_000
_MOST_REPEATS, _MOST_REPLAYED = 3, 10
_STEPS_BETWEEN_REPORTS = 32


def blend(logits: Floats, deep_share: float) -> NDArray[np.float64]:
    """Combine the DLRM's column of logits with the linear model's, if there is one."""
    return deep_share * logits[:, 0].astype(np.float64) + (1 - deep_share) * logits[:, -1]


class Loop:
    def __init__(
        self,
        learner: Learner,
        dataset: Dataset,
        cluster: Cluster,
        folder: Path,
        *,
        checkpoint_seconds: float,
        fixed_deep_share: float | None = None,
    ) -> None:
        self._learner, self._dataset, self._cluster = learner, dataset, cluster
        self._settings, self._checkpoints = learner.model.settings, Checkpoints(folder)
        self._checkpoint_seconds, self._saved_at = checkpoint_seconds, time.monotonic()
        self._fixed_share = fixed_deep_share if self._settings.linear_term else 1.0

    def _save(self, position: Position, as_best: bool = False) -> None:
        if self._cluster.is_chief:
            self._checkpoints.save(position, self._learner.state(), as_best=as_best)
        self._saved_at = time.monotonic()

    def _restore(self, path: Path) -> Position:
        """The chief reads the file and broadcasts it, so other workers may restart anywhere."""
        state, text = self._learner.state(), ""
        if self._cluster.is_chief:
            self._checkpoints.load(path, state)
            text = self._checkpoints.position(path).model_dump_json()
        for array in state.values():
            self._cluster.copy_from_chief(array)
        self._learner.set_dense(state["dense"])
        return Position.parse(self._cluster.text_of_chief(text), path)

    def _resume(self, run: str) -> Position:
        latest = self._checkpoints.latest
        found = self._cluster.is_chief and latest.exists()
        can_resume = found and self._checkpoints.position(latest).run == run
        if self._cluster.value_of_chief(can_resume):
            position = self._restore(latest)
            logger.info(f"resuming from the checkpoint at step {position.steps:,}")
            return position
        if found:
            logger.info(f"starting afresh, as {latest} is for another log or other settings")
        adapts_penalties = self._fixed_share is None
        settling = min(_SETTLING_EPOCHS, _SETTLING_ROWS // len(self._dataset.train) + 1)
        return Position(run=run, fewest_epochs=settling if adapts_penalties else 1)

    def _pass_over(self, parts: list[RecordRange], position: Position, description: str) -> None:
        learner, total = self._learner, sum(map(len, parts))
        stream = 3 if position.finishing else 2  # Streams 0 and 1 initialise the weights.
        seed = [self._settings.seed, stream, len(position.epochs)]
        with progress(description, only_if_slow=True) as report:
            for records in shuffled(parts, seed, position.window):
                rows, numbers, labels = learner.prepare(records)
                for first in range(position.window_rows, len(records), learner.batch_size):
                    batch = slice(first, first + learner.batch_size)
                    # The learning rate decays linearly to zero within each pass, so that the model
                    # is free of the last batches' noise whichever pass turns out to be the last.
                    rate_factor = 2 * (1 - position.epoch_rows / total)
                    losses = learner.learn(
                        rows[batch], numbers[batch], labels[batch], position.steps, rate_factor
                    )
                    position.deep_loss += float(losses[0])
                    position.linear_loss += float(losses[-1])
                    position.steps += 1
                    position.window_rows += len(rows[batch])
                    position.epoch_rows += len(rows[batch])
                    if position.steps % _STEPS_BETWEEN_REPORTS == 0:
                        report(position.epoch_rows, total)
                        if time.monotonic() - self._saved_at >= self._checkpoint_seconds:
                            self._save(position)
                position.window, position.window_rows = position.window + 1, 0

    def _validate(self, position: Position) -> Epoch:
        """Choose the blend that has the lowest validation loss, and report that loss."""
        blocks = [
            (self._learner.logits(r), r["label"].copy()) for r in self._dataset.validation.blocks()
        ]
        logits, labels = map(np.concatenate, zip(*blocks, strict=True))

        def loss_at(share: float) -> float:
            blended = blend(logits, share)
            return float((np.logaddexp(0, blended) - labels * blended).sum())

        if not np.isfinite(logits).all():
            raise HotrowError("training diverged: the validation loss is not a number")
        share = self._fixed_share
        if share is None:
            shares = np.linspace(0.05, 1, 20).round(2).tolist()
            share = min(
                shares, key=lambda s: loss_at(s) + _SHARE_PRIOR * (s - _USUAL_DEEP_SHARE) ** 2
            )
        share = self._cluster.value_of_chief(share)
        training_loss = share * position.deep_loss + (1 - share) * position.linear_loss
        return Epoch(
            training_loss=training_loss / position.epoch_rows,
            validation_loss=self._cluster.value_of_chief(loss_at(share) / len(labels)),
            deep_share=share,
        )

    def _should_stop(self, position: Position) -> bool:
        settings, done = self._settings, len(position.epochs)
        patience = 1 if len(self._dataset.train) >= _LONG_EPOCH_ROWS else settings.patience
        return done >= settings.max_epochs or done - position.best_epoch >= patience

    def fit(self, run: str) -> Position:
        """Train the learner's model, resuming from any checkpoint of the same `run`."""
        train, validation = self._dataset.train, self._dataset.validation
        position = self._resume(run)
        while not self._should_stop(position):
            number = len(position.epochs) + 1
            self._pass_over([train], position, f"epoch {number}")
            epoch = self._validate(position)
            position.epochs.append(epoch)
            logger.info(f"epoch {number}: validation log-loss {epoch.validation_loss:.4f}")
            # After one epoch all weights are still small, which says nothing about their columns.
            if number > 1 and self._fixed_share is None:
                self._learner.tables.adapt_penalties(self._dataset.click_rate)
            position.start_pass()
            self._save(position, as_best=position.best_epoch == number)
        if not position.finishing:
            if position.best_epoch < len(position.epochs):
                best = self._restore(self._checkpoints.of_epoch(position.best_epoch))
                position.steps = best.steps
            position.finishing = True
        # The validation rows are the most recent, so the last pass trains on them too. They repeat
        # to make up for missed epochs, mixed with training rows so that the model does not overfit.
        repeats = [validation] * min(position.best_epoch, _MOST_REPEATS)
        replayed = train[-_MOST_REPLAYED * len(validation) :]
        self._pass_over([replayed, *repeats], position, "add the validation rows")
        return position
