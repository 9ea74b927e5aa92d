"""Small DCN-v2 models, written in the ways that different libraries export them."""

import numpy as np

from support.graphs import save_model, to_bundle, weights

ROWS, WIDTH, DENSE = 200, 16, 5
JOINED = 4 * WIDTH
_INPUTS = f"int64[N] a, int64[N, 3] bag, int64[N] c, float[N, {DENSE}] d"
_PARTS = """ea = Gather(ta, a) rows = Gather(tb, bag) eb = ReduceSum<keepdims = 0>(rows, one)
    ec = Gather(tc, c) bottom = Gemm(d, wd, bd) ed = Relu(bottom)"""

JOINS = {
    "concat": "x0 = Concat<axis = -1>(eb, ed, ec, ea)",
    "stack": """ua = Unsqueeze(ea, one) ub = Unsqueeze(eb, one) uc = Unsqueeze(ec, one)
        ud = Unsqueeze(ed, one) all = Concat<axis = 1>(ua, ub, uc, ud) x0 = Flatten(all)""",
    "torchrec": """keyed = Concat<axis = 1>(ea, eb, ec) sa, sb, sc = Split<axis = 1>(keyed)
        ordered = Concat<axis = 1>(sc, sa, sb) sparse = Reshape(ordered, three_rows)
        ud = Unsqueeze(ed, one) all = Concat<axis = 1>(ud, sparse) x0 = Reshape(all, flat)""",
}

# In each, {x} is a layer's input, {y} its output and {n} its number.
CROSS_LAYERS = {
    "low rank": """v{n} = MatMul({x}, down{n}) u{n} = MatMul(v{n}, up{n}) s{n} = Add(u{n}, b{n})
        m{n} = Mul(x0, s{n}) {y} = Add(m{n}, {x})""",
    "full rank": """s{n} = Gemm<transB = 1>({x}, w{n}, b{n}) m{n} = Mul(s{n}, x0)
        {y} = Add({x}, m{n})""",
    "columns": """u{n} = MatMul(w{n}, {x}) s{n} = Add(u{n}, tall{n}) m{n} = Mul(x0, s{n})
        {y} = Add(m{n}, {x})""",
}


def _constants(seed):
    def layer(inputs, outputs, number=0):
        return weights(inputs, outputs, seed=10 * seed + number) / np.float32(inputs**0.5)

    found = {"one": [1], "two": [2], "three_rows": [0, 3, WIDTH], "flat": [0, JOINED]}
    found |= {f"t{name}": weights(ROWS, WIDTH, seed=i) / 2 for i, name in enumerate("abc")}
    found |= {"wd": layer(DENSE, WIDTH), "bd": weights(WIDTH), "top": layer(JOINED, 48)}
    found |= {"last": layer(48, 1)}
    for n in (1, 2):
        bias = weights(JOINED, seed=n) / 4
        found |= {f"down{n}": layer(JOINED, 32, n), f"up{n}": layer(32, JOINED, n)}
        found |= {f"w{n}": layer(JOINED, JOINED, n), f"b{n}": bias, f"tall{n}": bias[:, None]}
    return found


def cross_network(folder, join="concat", cross="low rank", seed=0, **changes):
    """Return the source model and its bundle. `join` may also be the text of any nodes."""
    layers = " ".join(CROSS_LAYERS[cross].format(x=f"x{n - 1}", y=f"x{n}", n=n) for n in (1, 2))
    joining, crossed = JOINS.get(join, join), "x2"
    if cross == "columns":
        joining = joining.replace("x0 =", "wide =") + " x0 = Unsqueeze(wide, two)"
        layers, crossed = layers + " crossed = Squeeze(x2, two)", "crossed"
    text = f"""({_INPUTS}) => (float[N, 1] y) {{ {_PARTS} {joining} {layers}
        hidden = MatMul({crossed}, top) active = Relu(hidden) y = MatMul(active, last) }}"""
    folder.mkdir(exist_ok=True)
    source = save_model(folder, text, **_constants(seed) | changes)
    return source, to_bundle(source, min_rows=100, max_batch=32768)[0]


def cross_inputs(rows, seed=0):
    random = np.random.default_rng(seed)
    return {
        "a": random.integers(ROWS, size=rows),
        "bag": random.integers(ROWS, size=(rows, 3)),
        "c": random.integers(ROWS, size=rows),
        "d": random.standard_normal((rows, DENSE), np.float32),
    }
