"""Epochs until the validation loss stops falling, then one pass that takes in the held-out rows."""

import logging
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hotrow.common.errors import HotrowError
from hotrow.common.progress import progress
from hotrow.training.checkpoint import Checkpoints, Epoch, Place
from hotrow.training.cluster import Cluster
from hotrow.training.dataset import Dataset
from hotrow.training.learner import Learner
from hotrow.training.spool import Spool, shuffled
from hotrow.training.tables import Floats

logger = logging.getLogger(__name__)

# The blend's prior, in nats: it rules while there are too few validation rows to say better.
_USUAL_DEEP_SHARE, _SHARE_PRIOR = 0.25, 12.0
# An epoch this long leaves too little noise for patience to be worth another.
_LONG_EPOCH_ROWS = 1_000_000
# The penalties take some epochs to settle, and a short log's validation loss is too noisy to wait
# for that. Meanwhile the blend guards against a DLRM that overfits.
_SETTLING_EPOCHS, _SETTLING_ROWS = 6, 500_000
_MOST_REPEATS, _MOST_REPLAYED = 3, 10
_STEPS_BETWEEN_CLOCKS = 32


def blend(logits: Floats, deep_share: float) -> NDArray[np.float64]:
    """The logit, from a column for the DLRM and perhaps one for the linear model."""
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

    def _save(self, place: Place, as_best: bool = False) -> None:
        if self._cluster.is_chief:
            self._checkpoints.save(place, self._learner.state(), as_best=as_best)
        self._saved_at = time.monotonic()

    def _restore(self, path: Path) -> Place:
        """Only the chief has the files, so another worker can come back on any machine."""
        state, text = self._learner.state(), ""
        if self._cluster.is_chief:
            self._checkpoints.load(path, state)
            text = self._checkpoints.place(path).model_dump_json()
        for array in state.values():
            self._cluster.copy_from_chief(array)
        self._learner.set_dense(state["dense"])
        return Place.parse(self._cluster.chiefs_text(text), path)

    def _resume(self, run: str) -> Place:
        latest = self._checkpoints.latest
        found = self._cluster.is_chief and latest.exists()
        if self._cluster.chiefs(found and self._checkpoints.place(latest).run == run):
            place = self._restore(latest)
            logger.info(f"resuming from the checkpoint at step {place.steps:,}")
            return place
        if found:
            logger.info(f"starting afresh, as {latest} is of another log or other settings")
        adapts = self._fixed_share is None
        settling = min(_SETTLING_EPOCHS, _SETTLING_ROWS // len(self._dataset.train) + 1)
        return Place(run=run, fewest_epochs=settling if adapts else 1)

    def _pass_over(self, parts: list[Spool], place: Place, description: str) -> None:
        learner, total = self._learner, sum(map(len, parts))
        seed = [self._settings.seed, 2 + place.finishing, len(place.epochs)]
        with progress(description, only_if_slow=True) as report:
            for records in shuffled(parts, seed, place.window):
                rows, numbers, labels = learner.prepare(records)
                for first in range(place.window_rows, len(records), learner.batch_size):
                    batch = slice(first, first + learner.batch_size)
                    # Each pass cools to a stop, so that it ends on a model free of its last
                    # batches' noise, and any of them can be the last.
                    pace = 2 * (1 - place.epoch_rows / total)
                    losses = learner.learn(
                        rows[batch], numbers[batch], labels[batch], place.steps, pace
                    )
                    place.deep_loss += float(losses[0])
                    place.linear_loss += float(losses[-1])
                    place.steps += 1
                    place.window_rows += len(rows[batch])
                    place.epoch_rows += len(rows[batch])
                    if place.steps % _STEPS_BETWEEN_CLOCKS == 0:
                        report(place.epoch_rows, total)
                        waited = self._cluster.is_chief and time.monotonic() - self._saved_at
                        if waited >= self._checkpoint_seconds:
                            self._save(place)
                place.window, place.window_rows = place.window + 1, 0

    def _validate(self, place: Place) -> Epoch:
        """Also chooses the blend."""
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
        share = self._cluster.chiefs(share)
        training_loss = share * place.deep_loss + (1 - share) * place.linear_loss
        return Epoch(
            training_loss=training_loss / place.epoch_rows,
            validation_loss=self._cluster.chiefs(loss_at(share) / len(labels)),
            deep_share=share,
        )

    def _should_stop(self, place: Place) -> bool:
        settings, done = self._settings, len(place.epochs)
        patience = 1 if len(self._dataset.train) >= _LONG_EPOCH_ROWS else settings.patience
        return done >= settings.max_epochs or done - place.best_epoch >= patience

    def fit(self, run: str) -> Place:
        """Leaves the model in the learner. Goes on from a checkpoint of the same `run`."""
        train, validation = self._dataset.train, self._dataset.validation
        place = self._resume(run)
        while not self._should_stop(place):
            number = len(place.epochs) + 1
            self._pass_over([train], place, f"epoch {number}")
            place.epochs.append(epoch := self._validate(place))
            logger.info(f"epoch {number}: validation log-loss {epoch.validation_loss:.4f}")
            # After just one epoch, small weights only mean that they have not grown yet.
            if number > 1 and self._fixed_share is None:
                self._learner.tables.adapt_strictness(self._dataset.click_rate)
            place.start_pass()
            self._save(place, as_best=place.best_epoch == number)
        if not place.finishing:
            if place.best_epoch < len(place.epochs):
                place.steps = self._restore(self._checkpoints.of_epoch(place.best_epoch)).steps
            place.finishing = True
        # The held-out rows are the latest, and too good to waste. They catch up on the epochs that
        # they missed, mixed with training rows so that the model does not drift towards them.
        repeats = [validation] * min(place.best_epoch, _MOST_REPEATS)
        replayed = train[-_MOST_REPLAYED * len(validation) :]
        self._pass_over([replayed, *repeats], place, "add the validation rows")
        return place
