"""Small models for each way in which the executor joins requests, with requests to send them."""

from dataclasses import dataclass, field

import numpy as np

from support.graphs import run_original, save_model, to_bundle, weights

IDS = 300
CONSTANTS = {
    "t": weights(IDS, 8),
    "users": weights(IDS, 8, seed=1),
    "w": weights(24, 16) / 4,
    "b": weights(16),
    "v": weights(16, 1) / 4,
    "v8": weights(8, 1),
    "zero": [0],
    "one": [1],
    "two": [2],
    "first": np.int64(0),
    "root": np.float32(8**0.5),
    "far": [2**63 - 1],
}
_TOP = "x = Concat<axis = -1>(u, e, a) m = MatMul(x, w) h = Add(m, b) r = Relu(h) y = MatMul(r, v)"
_ATTEND = """q = Unsqueeze(e, one) keys = Transpose<perm = [0, 2, 1]>(s) dots = MatMul(q, keys)
    scaled = Div(dots, root) p = Softmax<axis = -1>(scaled) mix = MatMul(p, s)
    a = Squeeze(mix, one)"""
_LOOK_UP = "u = Gather(users, user) e = Gather(t, item) s = Gather(t, history)"


def _ranker(length, body, user="N"):
    return f"""(int64[{user}] user, int64[{user}, {length}] history, int64[N] item)
        => (float[N, 1] y) {{ {_LOOK_UP} {body} }}"""


def _one_user(random, rows, length):
    shapes = {"user": 1, "history": (1, length), "item": rows}
    return {name: random.integers(IDS, size=shape) for name, shape in shapes.items()}


def _fixed_history(random, rows):
    return _one_user(random, rows, 6)


def _any_history(random, rows):
    return _one_user(random, rows, random.choice([1, 2, 7, 40]))


def _row_by_row(random, rows):
    shapes = {"user": rows, "history": (rows, random.choice([1, 3, 9, 20])), "item": rows}
    return {name: random.integers(IDS, size=shape) for name, shape in shapes.items()}


def _users_by_candidates(random, rows):
    users = random.choice([1, 1, 3])
    shapes = {"user": users, "history": (users, random.choice([2, 5])), "item": (users, rows)}
    return {name: random.integers(IDS, size=shape) for name, shape in shapes.items()}


@dataclass(frozen=True)
class Case:
    graph: str
    request: object
    """Takes a random generator and a number of rows."""
    layout: str
    shared: tuple = ()
    repeated: tuple = ()
    joins: bool = True
    padded: list = field(default_factory=list)

    def convert(self, folder, **options):
        """Returns the source, the bundle and the conversion."""
        folder.mkdir(exist_ok=True)
        source = save_model(folder, self.graph, **CONSTANTS)
        return source, *to_bundle(source, shared=self.shared, min_rows=100, **options)

    def expected(self, source, request):
        rows = len(request.get("item", ()))
        return run_original(
            source, request | {n: request[n].repeat(rows, 0) for n in self.repeated}
        )


_USER = ("user", "history")
CASES = {
    "attention": Case(_ranker(6, f"{_ATTEND} {_TOP}"), _fixed_history, "groups", _USER, _USER),
    "histories of any length": Case(
        _ranker("L", f"{_ATTEND} {_TOP}"), _any_history, "groups", _USER, _USER, padded=["history"]
    ),
    "self-attention over any length": Case(
        _ranker(
            "L",
            f"""st = Transpose<perm = [0, 2, 1]>(s) pairs = MatMul(s, st) p = Softmax(pairs)
            mixed = MatMul(p, s) a = ReduceMax<axes = [1], keepdims = 0>(mixed) {_TOP}""",
        ),
        _any_history,
        "groups",
        _USER,
        _USER,
    ),
    "candidates that interact": Case(
        _ranker(6, f"{_ATTEND} {_TOP.replace('y =', 'z =')} y = Softmax<axis = 0>(z)"),
        _fixed_history,
        "whole",
        _USER,
        _USER,
        joins=False,
    ),
    "one user broadcast": Case(
        _ranker(
            6,
            """own = Gather(s, first) keys = Transpose(own) dots = MatMul(e, keys)
            p = Softmax(dots) a = MatMul(p, own) x = Mul(a, u) y = MatMul(x, v8)""",
            user=1,
        ),
        _fixed_history,
        "groups",
    ),
    "a user axis with its own name": Case(
        _ranker(
            6, "a = ReduceSum<keepdims = 0>(s, one) x = Add(a, u) y = Gemm<transB = 1>(e, x)", "U"
        ),
        _fixed_history,
        "groups",
        _USER,
    ),
    "an operator that cannot be stacked": Case(
        _ranker(
            6,
            """small = Mod(item, two) picked = Gather<axis = 1>(s, small) a = Squeeze(picked, zero)
            x = Sum(a, u, e) y = MatMul(x, v8)""",
            user=1,
        ),
        _fixed_history,
        "groups",
        joins=False,
    ),
    "users by candidates": Case(
        f"""(int64[U] user, int64[U, L] history, int64[U, C] item) => (float[U, C, 1] y) {{
        {_LOOK_UP} keys = Transpose<perm = [0, 2, 1]>(s) dots = MatMul(e, keys) p = Softmax(dots)
        a = MatMul(p, s) each = Unsqueeze(u, one) x = Mul(a, each) y = MatMul(x, v8) }}""",
        _users_by_candidates,
        "groups",
        padded=["history"],
    ),
    "rows with histories of any length": Case(
        _ranker(
            "L",
            f"""{_ATTEND.replace("a =", "at =")} mean = ReduceMean<axes = [1], keepdims = 0>(s)
            a = Add(at, mean) {_TOP}""",
        ),
        _row_by_row,
        "rows",
        padded=["history"],
    ),
    "a weighted history of any length": Case(
        _ranker(
            "L",
            f"""real = Cast<to = 1>(history) share = Sin(real) each = Unsqueeze(share, two)
            weighted = Mul(s, each) a = ReduceSum<keepdims = 0>(weighted, one) {_TOP}""",
        ),
        _row_by_row,
        "rows",
        padded=["history"],
    ),
    "a pooled history of any length": Case(
        _ranker("L", f"a = ReduceMean<axes = [1], keepdims = 0>(s) {_TOP}"),
        _row_by_row,
        "rows",
        padded=["history"],
    ),
}
