"""The devices and workers that train together, through `tf.distribute`."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from hotrow.training.worker import Worker

_MESSAGE_BYTES = 64 << 20
# With less work than this in a step, TensorFlow's thread pools cost more time than they save.
_WORTH_THREADS = 200_000_000


class Cluster:
    """Create this before any tensor. All workers must make the same calls in the same order."""

    def __init__(self, step_work: int) -> None:
        """`step_work` is the number of dense parameters times the batch size."""
        worker, gpus = Worker.from_environment(), tf.config.list_physical_devices("GPU")
        self.is_chief, self._alone = worker.is_chief, worker.count == 1
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
        if step_work < _WORTH_THREADS:
            tf.config.threading.set_intra_op_parallelism_threads(1)
            if self._alone and not gpus:
                tf.config.threading.set_inter_op_parallelism_threads(1)
        tf.config.experimental.enable_op_determinism()
        if not self._alone:
            resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
            self.strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)
        elif len(gpus) > 1:
            self.strategy = tf.distribute.MirroredStrategy()
        else:
            self.strategy = tf.distribute.get_strategy()
        self.replicas: int = self.strategy.num_replicas_in_sync
        kind = "GPU" if gpus else "CPU worker"
        self.devices = f"1 {kind}" if self.replicas == 1 else f"{self.replicas} {kind}s"

    def copy_from_chief(self, array: NDArray[Any]) -> None:
        """Overwrite a contiguous array, bit for bit, with the chief's of the same size."""
        if self._alone:
            return
        words = array.reshape(-1).view(np.int32)
        for first in range(0, len(words), _MESSAGE_BYTES // 4):
            part = words[first : first + _MESSAGE_BYTES // 4]
            # The other replicas contribute zeros, so an all-reduce acts as a broadcast.
            offered = self.strategy.experimental_distribute_values_from_function(
                lambda replica, part=part: tf.constant(
                    part if replica.replica_id_in_sync_group == 0 else np.zeros_like(part)
                )
            )
            part[:] = self.strategy.reduce("sum", offered, axis=None).numpy()

    def value_of_chief(self, value: float) -> float:
        """Broadcast the chief's number, so that rounding cannot make workers decide differently."""
        held = np.array([value], np.float64)
        self.copy_from_chief(held)
        return float(held[0])

    def text_of_chief(self, text: str) -> str:
        data = text.encode()
        words = int(self.value_of_chief(len(data))) // 4 + 1
        held = np.frombuffer(data.ljust(words * 4)[: words * 4], np.int32).copy()
        self.copy_from_chief(held)
        return held.tobytes().decode().rstrip()
