"""A model whose reply shows which rows and which weights it was computed from."""

import contextlib
import tempfile
import threading
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from hotrow.bundle.bundle import Bundle, writing_bundle
from hotrow.bundle.delta import Delta
from hotrow.graph_surgery.convert import convert
from hotrow.plugin.updates.live_model import LiveModel
from support.graphs import save_model
from support.waiting import eventually

ROWS, WIDTH = 200, 4
KEYS = np.arange(ROWS)
PARTS = ("a", "b", "w")
# Table a is read twice, and the second read depends on the first, so that they are two lookups.
_GRAPH = """(int64[N, 1] k, float[N, 1, 4] x) => (float[N, 1, 16] y) {
    ra = Gather(a, k) rb = Gather(b, k) rw = MatMul(x, w)
    nothing = Sub(ra, ra) total = ReduceMax<axes = [2], keepdims = 0>(nothing)
    zero = Cast<to = 7>(total) same = Add(k, zero) again = Gather(a, same)
    y = Concat<axis = 2>(ra, rb, rw, again) }"""


def rows_of(table, stamp, keys=KEYS):
    """The first column is the stamp, and the others differ between keys and tables."""
    step = 1 + PARTS.index(table)
    return (stamp + keys[:, None] * np.arange(WIDTH) * step).astype(np.float32)


def request(keys=KEYS[::7]):
    return {"k": keys[:, None], "x": np.ones((len(keys), 1, WIDTH), np.float32)}


def stamps_in(outputs, keys=KEYS[::7]):
    """Fails unless each of the three parts is wholly of one stamp."""
    ra, rb, rw, again = np.split(outputs["y"][:, 0], 4, axis=1)
    a, b, w = int(ra[0, 0]), int(rb[0, 0]), int(rw[0, 0])
    np.testing.assert_array_equal(ra, rows_of("a", a, keys))
    np.testing.assert_array_equal(again, ra)
    np.testing.assert_array_equal(rb, rows_of("b", b, keys))
    np.testing.assert_array_equal(rw, np.full_like(rw, w))
    return {"a": a, "b": b, "w": w}


def matrix(stamp):
    """Each column adds up to the stamp."""
    return (np.eye(WIDTH) * (stamp + 6) - 1.5).astype(np.float32)


def stamped_bundle(folder, name="m", **options):
    folder.mkdir(exist_ok=True)
    source = save_model(folder, _GRAPH, a=rows_of("a", 0), b=rows_of("b", 0), w=matrix(0))
    with writing_bundle(folder / "bundle") as draft:
        convert(source, draft, name=name, cache_fraction=0.2, **options)
    return folder / "bundle"


def write_weights(bundle, stamp, folder):
    model = onnx.load(bundle / "model.onnx")
    (stored,) = [each for each in model.graph.initializer if each.dims == [WIDTH, WIDTH]]
    stored.CopyFrom(numpy_helper.from_array(matrix(stamp), stored.name))
    onnx.save(model, folder / "model.onnx")
    return folder


class Releaser:
    """Makes versions, and keeps the stamps that each one's replies must show."""

    def __init__(self, bundle, **options):
        self.bundle, self.model = bundle, LiveModel(Bundle.open(bundle), **options)
        self.stamps = {0: dict.fromkeys(PARTS, 0)}

    @property
    def latest(self):
        return max(self.stamps)

    def release(self, parts="abw", waits=True, **options):
        number = self._expect(self.stamps[self.latest] | dict.fromkeys(parts, self.latest + 1))
        deltas = {name: Delta.of(KEYS, rows_of(name, number)) for name in parts if name != "w"}
        with tempfile.TemporaryDirectory() as folder, self._unless_refused():
            weights = write_weights(self.bundle, number, Path(folder)) if "w" in parts else None
            version = self.model.release(deltas, weights, source="test", **options)
        return self._finish(version, waits)

    def update_alone(self, table):
        """As the Kafka consumer does, which knows nothing of the model."""
        number = self._expect(self.stamps[self.latest] | {table: self.latest + 1})
        self.model.tables[table].update(Delta.of(KEYS, rows_of(table, number)), "kafka")
        return self._finish(self.model.latest(), True)

    def roll_back(self, number):
        self._expect(self.stamps[number])
        with self._unless_refused():
            version = self.model.roll_back(number)
        return self._finish(version, True)

    def check(self, outputs, keys=KEYS[::7]):
        assert stamps_in(outputs, keys) == self.stamps[outputs.version]
        return outputs.version

    def _expect(self, stamps):
        self.stamps[self.latest + 1] = stamps
        return self.latest

    @contextlib.contextmanager
    def _unless_refused(self):
        try:
            yield
        except Exception:
            del self.stamps[self.latest]
            raise

    def _finish(self, version, waits):
        assert version.number == self.latest
        if waits:
            self.model.wait_until_served(version)
        return version


@contextlib.contextmanager
def checked_traffic(releaser, *predictors):
    """Calls each without a pause. Yields a function that waits until all have seen the latest."""
    seen, failures, stop = [0] * len(predictors), [], threading.Event()

    def work(number):
        try:
            while not stop.is_set():
                version = releaser.check(predictors[number](request()))
                assert version >= seen[number]
                seen[number] = version
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=[n]) for n in range(len(predictors))]
    for thread in threads:
        thread.start()
    try:
        yield lambda: eventually(lambda: failures or min(seen) == releaser.latest)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    if failures:
        raise failures[0]
