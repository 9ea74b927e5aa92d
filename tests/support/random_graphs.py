"""Random graphs of the operators that the axis analysis knows."""

import random
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from hotrow import HotrowError
from hotrow.graph_surgery.analysis.axes.facts import Content
from hotrow.graph_surgery.analysis.axes.propagate import AxisAnalysis
from hotrow.graph_surgery.ir.interpreter import Session
from hotrow.graph_surgery.ir.protos import import_graph

# The fixed sizes divide or equal the row count, so that axes can be confused with the rows.
ROWS, PARTS = 6, (slice(0, 1), slice(1, 3), slice(3, 6))
SHAPES = {"a": [], "b": [6], "c": [2, 3]}
INPUTS = {
    name: np.random.default_rng(len(shape)).normal(size=[ROWS, *shape]).astype(np.float32)
    for name, shape in SHAPES.items()
}


class RandomGraph:
    """Grows by steps that ONNX Runtime accepts and that the analysis does not call mixing."""

    def __init__(self, seed):
        self.random, self.nodes, self.constants = random.Random(seed), [], []
        self.values, self.rejected = dict(INPUTS), 0

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(np.array(value), f"k{len(self.constants)}"))
        return self.constants[-1].name

    def add(self, op, *inputs, outputs=1, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        made = [f"t{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op, names, made, **attributes))
        return made[0]

    def model(self, outputs, shapes=SHAPES):
        inputs = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", *shape])
            for name, shape in shapes.items()
        ]
        declared = [helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in outputs]
        graph = helper.make_graph(self.nodes, "g", inputs, declared, self.constants)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])

    def facts(self, outputs):
        graph = import_graph(self.model(outputs))
        analysis = AxisAnalysis(graph, SHAPES)
        return {tensor.name: analysis[tensor] for tensor in graph.outputs}

    def tensor(self):
        return self.random.choice(list(self.values)[-self.random.choice([2, 99]) :])

    def size_of(self, tensor, axis):
        return self.add("Gather", self.add("Shape", tensor), [axis])

    def size(self):
        """A size for a target shape: fixed, inferred, or computed from some tensor's shape."""
        other = self.tensor()
        if self.random.random() < 0.5 or not self.values[other].ndim:
            return [self.random.choice([-1, -1, 0, 1, 1, 2, 3, 6])]
        size = self.size_of(other, self.random.randrange(self.values[other].ndim))
        op = self.random.choice(["Identity", "Identity", "Mul", "Div", "Add", "Min", "Max"])
        return size if op == "Identity" else self.add(op, size, [self.random.choice([1, 2, 3])])

    def shape(self, rank=None):
        sizes = [self.size() for _ in range(rank or self.random.randint(1, 3))]
        return self.add("Concat", *sizes, axis=0)

    def indices(self, tensor):
        return self.add("Cast", self.add("Greater", tensor, np.float32(0)), to=TensorProto.INT64)

    def positions(self, tensor):
        count = self.add("Squeeze", self.size_of(tensor, 0), [0])
        return self.add("Range", 0, count, 1)

    def select_own_row(self, x, y):
        columns = [self.add("Reshape", self.positions(y), [-1, 1])]
        columns.append(self.add("Reshape", self.indices(y), [-1, 1]))
        self.random.shuffle(columns)
        return self.add("GatherND", x, self.add("Concat", *columns, axis=-1))

    def step(self):
        add, choose, x, y = self.add, self.random.choice, self.tensor(), self.tensor()
        shape = self.values[x].shape or (1,)
        rank, axis = len(shape), self.random.randrange(-len(shape), len(shape))
        weights = np.random.default_rng(0).normal(size=(shape[-1], 6)).astype(np.float32)
        equations = ["ij,kj->ik", "ij,ij->i", "...j,...j->...", "ij,ik->jk", "i,j->ij"]
        steps = [
            lambda: add("Tanh", x),
            lambda: add(choose(["Add", "Mul", "Max"]), x, y),
            lambda: add("Add", x, weights[:, 0]),
            lambda: add("Where", add("Less", x, y), x, y),
            lambda: add("MatMul", *self.random.sample([x, choose([y, weights])], 2)),
            lambda: add("Gemm", x, choose([y, weights]), transA=choose([0, 1])),
            lambda: add("Einsum", x, y, equation=choose(equations)),
            lambda: add(choose(["Softmax", "LpNormalization"]), x, axis=axis),
            lambda: add("LayerNormalization", x, np.ones(shape[axis:], np.float32), axis=axis),
            lambda: add("ReduceSum", x, [axis], keepdims=choose([0, 1])),
            lambda: add("ReduceMax", x),
            lambda: add("CumSum", x, axis),
            lambda: add("TopK", x, [1], axis=axis, outputs=2),
            lambda: add("Transpose", x, perm=self.random.sample(range(rank), rank)),
            lambda: add("Reshape", x, self.shape()),
            lambda: add("Reshape", x, add("Concat", self.size(), [-1], axis=0)),
            lambda: add("Reshape", x, add("Concat", [-1], self.size(), axis=0)),
            lambda: add("Reshape", x, add("Shape", y)),
            lambda: add("Flatten", x, axis=axis),
            lambda: add("Unsqueeze", x, [axis]),
            lambda: add("Squeeze", x, *choose([[], [[axis]]])),
            lambda: add("Expand", x, self.shape()),
            lambda: add("Tile", x, self.shape(rank)),
            lambda: add("ConstantOfShape", self.shape()),
            lambda: add("Concat", x, choose([x, y]), axis=axis),
            lambda: add("Split", x, axis=axis, outputs=2),
            lambda: add("Slice", x, [choose([0, 0, 1, -1])], self.size(), [axis]),
            lambda: add("Pad", x, [choose([0, 0, 1]) for _ in range(2 * rank)]),
            lambda: add("Trilu", x),
            lambda: add("Conv", x, np.ones((6, *shape[1:2], 2), np.float32), pads=[1, 0]),
            lambda: add("MaxPool", x, kernel_shape=[2], strides=[choose([1, 2])]),
            lambda: add("Gather", choose([x, weights]), self.indices(y), axis=choose([0, axis])),
            lambda: add("GatherElements", choose([x, weights]), self.indices(y), axis=axis),
            lambda: add("GatherND", x, self.indices(y), batch_dims=choose([0, 1])),
            lambda: add("ScatterElements", x, self.indices(y), y, axis=axis, reduction="add"),
            lambda: add("OneHot", self.indices(x), 2, np.float32([0, 1]), axis=axis),
            lambda: add("Mul", x, add("Cast", self.size_of(y, 0), to=TensorProto.FLOAT)),
            lambda: add("Cast", self.positions(x), to=TensorProto.FLOAT),
            lambda: self.select_own_row(x, y),
        ]
        return choose(steps)()

    def grow(self):
        kept = len(self.nodes), len(self.constants)
        name = self.step()
        if self.facts([name])[name].content is Content.MIXED:
            self.rejected += 1
        else:
            try:
                value = Session(self.model([name]), Path("g")).run(INPUTS)[name]
                if 0 < value.size < 2000 and value.ndim < 5:
                    self.values[name] = value
                    return
            except HotrowError:
                pass
        del self.nodes[kept[0] :], self.constants[kept[1] :]
