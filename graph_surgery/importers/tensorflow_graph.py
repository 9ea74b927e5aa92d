"""Edits a frozen TensorFlow graph: new operators are added beside the old, and then wired in."""

from collections.abc import Sequence
from typing import Any, Self


def _infer_lookup_shape(op: Any) -> None:
    """TensorFlow cannot tell this shape once a table has become a placeholder."""
    if op.type == "LookupTableFindV2":
        op.outputs[0].set_shape(op.inputs[1].shape)


class FrozenGraph:
    """Within `with`, TensorFlow's functions add their operators to this graph."""

    def __init__(self, definition: Any, inputs: Sequence[str], outputs: Sequence[str], tf: Any):
        """`inputs` and `outputs` name tensors. An output is made by an Identity, which stays."""
        self.tf, self.inputs, self.outputs = tf, list(inputs), list(outputs)
        self._load(definition)

    def _load(self, definition: Any) -> None:
        self.graph = self.tf.Graph()
        self._replacements: dict[str, str] = {}
        with self.graph.as_default():
            self.tf.import_graph_def(definition, name="")
        for op in self.operators():
            _infer_lookup_shape(op)

    def __enter__(self) -> Self:
        self._scope = self.graph.as_default()
        self._scope.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._scope.__exit__(*error)
        if error[0] is None and self._replacements:
            self.prune()

    def operators(self, *types: str) -> list[Any]:
        """List the operators of these types, or all of them, each after those that it reads."""
        return [op for op in self.graph.get_operations() if not types or op.type in types]

    def replace(self, old: Any, new: Any) -> None:
        """Once the `with` block ends, every reader of `old` reads `new`."""
        self._replacements[old.name] = new.name

    def copy(self, op: Any, inputs: Sequence[Any], **types: Any) -> Any:
        """Add an operator like `op`, with other inputs and these type attributes."""
        attributes = {k: v for k, v in op.node_def.attr.items() if not k.startswith("_")}
        for name, dtype in types.items():
            attributes[name] = self.tf.compat.v1.AttrValue(type=dtype.as_datatype_enum)
        added = self.graph.create_op(op.type, list(inputs), name=op.name, attrs=attributes)
        _infer_lookup_shape(added)
        return added

    def constant(self, tensor: Any) -> Any:
        """Return the tensor's value if it is known, and otherwise None."""
        return self.tf.get_static_value(tensor)

    def definition(self) -> Any:
        """Return what the outputs need. Assertions are dropped, since ONNX has none."""
        definition = self.graph.as_graph_def(add_shapes=True)
        for node in definition.node:
            names = [name for name in node.input if not name.startswith("^")]
            for position, name in enumerate(names):
                full = name if ":" in name else f"{name}:0"
                while full in self._replacements:
                    names[position] = full = self._replacements[full]
            node.input[:] = [name.removesuffix(":0") for name in names]
            node.attr.pop("_class", None)
        nodes = {node.name: node for node in definition.node}
        needed, pending = set(), [*self.inputs, *self.outputs]
        while pending:
            if (name := pending.pop().partition(":")[0]) not in needed:
                needed.add(name)
                pending += nodes[name].input
        for position in reversed(range(len(definition.node))):
            if definition.node[position].name not in needed:
                del definition.node[position]
        return definition

    def prune(self) -> None:
        self._load(self.definition())


def skip_identities(tensor: Any) -> Any:
    while tensor.op.type in ("Identity", "IdentityN"):
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor


def freeze_gathers_in_functions(definition: Any, tf: Any) -> None:
    """Freezing passes a variable's values to a branch or loop, but leaves its gathers as they were.

    Those still expect the variable itself, so they become the gathers of a plain tensor.
    """
    for function in definition.library.function:
        arguments = function.signature.input_arg
        values = {each.name for each in arguments if each.type != tf.resource.as_datatype_enum}
        for node in list(function.node_def):
            if node.op not in ("ResourceGather", "ResourceGatherNd") or node.input[0] not in values:
                continue
            node.attr["Tparams"].CopyFrom(node.attr["dtype"])
            for name in ("dtype", "validate_indices", "_class"):
                node.attr.pop(name, None)
            if node.op == "ResourceGatherNd":
                node.op = "GatherNd"
                continue
            axis = function.node_def.add(name=f"{node.name}/axis", op="Const")
            axis.attr["dtype"].type = node.attr["Taxis"].type = tf.int32.as_datatype_enum
            position = node.attr["batch_dims"].i if "batch_dims" in node.attr else 0
            axis.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(position, tf.int32))
            node.op = "GatherV2"
            node.input.insert(2, f"{axis.name}:output:0")
