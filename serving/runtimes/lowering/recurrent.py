"""ONNX's recurrent layers, unrolled over time. They compile if the number of steps is fixed."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from hotrow.serving.runtimes.lowering.shaping import unbound
from hotrow.serving.runtimes.lowering.tensors import Attributes, Operator, in_row_order, widened

Activation = Callable[[Tensor], Tensor]
State = list[Tensor]
Step = Callable[[Tensor, State], State]
"""Takes one step's product of the input, with its bias, and the state, whose first part is h."""

# Compiling takes about a second for each step.
_MOST_COMPILED_STEPS = 256
# Each has the defaults of the parameters that it takes, which are alpha and then beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1, 0)),
    "elu": (functional.elu, (1,)),
    "hardsigmoid": (lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1), (0.2, 0.5)),
    "leakyrelu": (functional.leaky_relu, (0.01,)),
    "relu": (torch.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: alpha * (beta * x).tanh(), (1, 1)),
    "sigmoid": (torch.sigmoid, ()),
    "softplus": (functional.softplus, ()),
    "softsign": (functional.softsign, ()),
    "tanh": (torch.tanh, ()),
    "thresholdedrelu": (lambda x, alpha: torch.where(x > alpha, x, 0), (1,)),
}
BAD_LENGTH = "a sequence length is negative, or longer than the recurrent layer's input"


def _activations(attributes: Attributes, defaults: list[str]) -> list[Activation]:
    """The lists of alphas and betas have entries only for the functions that take one."""
    given = [iter(attributes.get(name, ())) for name in ("activation_alpha", "activation_beta")]

    def bind(name: str) -> Activation:
        function, usual = _ACTIVATIONS[name.lower()]
        parameters = [next(values, value) for values, value in zip(given, usual, strict=False)]
        return lambda x: function(x, *parameters)

    return [bind(name) for name in attributes.get("activations", defaults)]


def _clipped(attributes: Attributes, x: Tensor) -> Tensor:
    return x.clamp(-attributes["clip"], attributes["clip"]) if "clip" in attributes else x


def _simple_step(
    attributes: Attributes, r: Tensor, bias: Tensor, functions: list[Activation], _: None
) -> Step:
    return lambda x, state: [functions[0](_clipped(attributes, x + state[0] @ r.T + bias))]


def _gru_step(
    attributes: Attributes, r: Tensor, bias: Tensor, functions: list[Activation], _: None
) -> Step:
    (f, g), split = functions, 2 * r.shape[1]
    resets_product = attributes.get("linear_before_reset")

    def step(x: Tensor, state: State) -> State:
        (h,) = state
        product = h @ r.T + bias if resets_product else h @ r[:split].T + bias[:split]
        update, reset = f(_clipped(attributes, x[:, :split] + product[:, :split])).chunk(2, 1)
        if resets_product:
            memory = reset * product[:, split:]
        else:
            memory = (reset * h) @ r[split:].T + bias[split:]
        return [(1 - update) * g(_clipped(attributes, x[:, split:] + memory)) + update * h]

    return step


def _lstm_step(
    attributes: Attributes,
    r: Tensor,
    bias: Tensor,
    functions: list[Activation],
    peepholes: Tensor | None,
) -> Step:
    f, g, squash = functions

    def gate(x: Tensor, number: int, cell: Tensor) -> Tensor:
        x = x if peepholes is None else x + peepholes.chunk(3)[number] * cell
        return f(_clipped(attributes, x))

    def step(x: Tensor, state: State) -> State:
        h, cell = state
        admit, emit, forget, candidate = (x + h @ r.T + bias).chunk(4, 1)
        admit = gate(admit, 0, cell)
        forget = 1 - admit if attributes.get("input_forget") else gate(forget, 2, cell)
        cell = forget * cell + admit * g(_clipped(attributes, candidate))
        return [gate(emit, 1, cell) * squash(cell), cell]

    return step


def _unroll(
    step: Step, products: Tensor, state: State, lengths: Tensor | None, is_reversed: bool
) -> State:
    """Return every step's h, and then the last state. Steps past a row's length give zeros."""
    steps, outputs = list(enumerate(unbound(products, 0))), []
    for time, x in reversed(steps) if is_reversed else steps:
        new = step(x, state)
        if lengths is None:
            state = new
            outputs.append(new[0])
        else:
            is_inside = time < lengths
            state = [torch.where(is_inside, *pair) for pair in zip(new, state, strict=True)]
            outputs.append(torch.where(is_inside, new[0], 0))
    if lengths is not None:  # ONNX Runtime gives an empty row zeros, and not its initial state.
        state = [torch.where(lengths > 0, part, 0) for part in state]
    if not outputs:
        return [state[0].new_zeros((0, *state[0].shape)), *state]
    return [torch.stack(outputs[::-1] if is_reversed else outputs), *state]


def _recurrent(
    make_step: Callable[..., Step], default_functions: list[str], states: int
) -> Operator:
    def run(
        attributes: Attributes, x: Tensor, w: Tensor, r: Tensor, *optional: Tensor | None
    ) -> Sequence[Tensor]:
        bias, lengths, *initial, peepholes = (*optional, *[None] * 5)[: 3 + states]
        is_batch_first, dtype = attributes.get("layout"), x.dtype
        # Rounding to 16 bits would add up over the steps.
        x = widened(in_row_order(x.transpose(0, 1) if is_batch_first else x))
        wide = x.dtype
        (steps, rows, _), (directions, gates, size) = x.shape, r.shape
        if torch.compiler.is_exporting() and not (
            isinstance(steps, int) and steps <= _MOST_COMPILED_STEPS
        ):
            raise ValueError(f"a recurrent layer needs a fixed length up to {_MOST_COMPILED_STEPS}")
        if lengths is not None:
            attributes["faults"].add(BAD_LENGTH, (lengths < 0) | (lengths > steps))
            lengths = lengths[:, None]
        bias = x.new_zeros(directions, 2 * gates) if bias is None else bias.to(wide)
        count = len(default_functions)
        functions, results = _activations(attributes, default_functions * directions), []
        for way in range(directions):
            state = [
                x.new_zeros(rows, size)
                if part is None
                else unbound(part, 1 if is_batch_first else 0)[way].to(wide)
                for part in initial
            ]
            own = functions[way * count :][:count], None if peepholes is None else peepholes[way]
            step = make_step(attributes, r[way].to(wide), bias[way, gates:], *own)
            products = x @ w[way].to(wide).T + bias[way, :gates]
            is_reversed = way == 1 or attributes.get("direction") == "reverse"
            results.append(_unroll(step, products, state, lengths, is_reversed))
        stacked = [torch.stack(parts, -3).to(dtype) for parts in zip(*results, strict=True)]
        return [each.movedim(-2, 0) for each in stacked] if is_batch_first else stacked

    return run


RECURRENT: dict[str, Operator] = {
    "GRU": _recurrent(_gru_step, ["Sigmoid", "Tanh"], 1),
    "LSTM": _recurrent(_lstm_step, ["Sigmoid", "Tanh", "Tanh"], 2),
    "RNN": _recurrent(_simple_step, ["Tanh"], 1),
}
