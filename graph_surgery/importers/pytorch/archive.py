"""Reads a .pt2 file from torch.export.save. Its weights are mapped, and none of its code runs.

torch.export.load would copy every table into memory. It also unpickles parts of the file and
evaluates others as Python, so the program is checked here before PyTorch sees it.
"""

import ast
import json
import re
import struct
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import sympy
import torch
from torch._export.serde import schema, serialize
from torch.utils import _pytree as pytree
from torch.utils._sympy import functions as size_functions

from hotrow.common.errors import HotrowError, require, wrapping_errors
from hotrow.graph_surgery.importers.pytorch.checkpoint_files import check_uncompressed
from hotrow.graph_surgery.importers.pytorch.jagged_program import FIELDS, JaggedField, by_feature
from hotrow.graph_surgery.importers.pytorch.names import (
    Place,
    input_names,
    output_names,
    unlike_inputs,
)
from hotrow.graph_surgery.importers.pytorch.program import TorchProgram, quietly
from hotrow.graph_surgery.importers.pytorch.tensors import StoredTensor, WeightFolder
from hotrow.graph_surgery.importers.pytorch.weights import Weight, WeightSource, load

_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims|fbgemm)\.(?!from_file|save|_print|_)\w+\.\w+"
    r"|torch\.ops\.aten\._(?!_|print)\w+\.\w+|torch\.ops\.aten\.__i?(and|or|xor|[lr]shift)__\.\w+"
    r"|torch\.ops\.higher_order\.(cond|scan|while_loop|wrap_with_(set_grad_enabled|autocast))"
    r"|torch\._?sym_[a-z]+|math\.(ceil|floor|trunc)"
    r"|_operator\.(getitem|add|sub|mul|floordiv|truediv|mod|pow|neg|pos|eq|ne|[lg][te]|and_|or_)"
)
_SIZE_SYNTAX = (
    *(ast.Expression, ast.Call, ast.keyword, ast.Name, ast.Load, ast.Constant),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop),
)
# PyTorch writes these strings into Python source: the first as names, and the others in quotes.
_NAME_KEYS = ("name", "as_name", "user_input_name")
_PATH_KEYS = ("parameter_name", "buffer_name", "tensor_constant_name")
_ZIP_HEADER = struct.Struct("<26xHH")


def _is_size_expression(text: str) -> bool:
    for node in ast.walk(ast.parse(text, mode="eval")):
        if not isinstance(node, _SIZE_SYNTAX):
            return False
        if isinstance(node, ast.Constant) and not re.fullmatch(r"\w+|[-+.e\d]+", str(node.value)):
            return False
        if isinstance(node, ast.Name) and not re.fullmatch(r"[a-z]{1,2}\d+|int_oo", node.id):
            known = vars(size_functions).get(node.id, vars(sympy).get(node.id))
            if not issubclass(known if isinstance(known, type) else type(known), sympy.Basic):
                return False
    return True


def _make_safe(part: Any, path: Path) -> None:
    """Check every string that PyTorch would run, and move the program to the CPU."""
    items = part.items() if isinstance(part, dict) else enumerate(part)
    for key, value in list(items):
        if key in ("device", "as_device") and isinstance(value, dict) and "type" in value:
            part[key] = {"type": "cpu", "index": None}
        elif key == "metadata" and all(isinstance(each, str) for each in value.values()):
            part[key] = {name: value[name] for name in ("nn_module_stack",) if name in value}
        elif isinstance(value, dict | list):
            _make_safe(value, path)
        elif not isinstance(value, str):
            continue
        elif key in ("target", "as_operator"):
            if not _OPERATOR.fullmatch(value):
                raise HotrowError(f"{path}: it calls {value!r:.80}, which is no tensor operator")
            if value.startswith("torch.ops.fbgemm."):
                require("fbgemm_gpu", "torchrec")
        elif (
            (key == "expr_str" and not _is_size_expression(value))
            or (key in _NAME_KEYS and not re.fullmatch(r"\w*", value))
            or (key in _PATH_KEYS and re.search(r"[\"'\\\r\n]", value))
        ):
            raise HotrowError(f"{path}: found {value!r:.80} as a {key}, which could run code")


def _places(tree: dict[str, Any], place: Place, fields: dict[str, Any]) -> Iterator[Place]:
    """Walk one of PyTorch's serialised trees, without importing the classes that it names."""
    children, context = tree["children_spec"], tree["context"]
    if tree["type"] is None:
        yield place
        return
    keys: list[Any] = list(range(len(children)))
    if tree["type"].endswith(".KeyedJaggedTensor"):
        keys = [JaggedField(tuple(json.loads(context)), field) for field in FIELDS[: len(children)]]
    elif tree["type"] in ("builtins.dict", "collections.OrderedDict"):
        keys = json.loads(context)
    elif tree["type"] == "collections.namedtuple" and context in fields:
        keys = fields[context]["field_names"]
    elif str(context).startswith("[["):  # A dataclass lists its fields, and then those set to None.
        keys = [*json.loads(context)[0], *keys][: len(children)]
    for key, child in zip(keys, children, strict=True):
        yield from _places(child, (*place, key), fields)


def _flatten_signature(module: dict[str, Any]) -> tuple[list[str | JaggedField], list[str]]:
    """Make the program take and return flat tuples, and name the tensors in them."""
    root, fields = module["module_call_graph"][0], module.get("treespec_namedtuple_fields", {})
    call, specs = root["signature"], module["signature"]
    positional, keywords = json.loads(call["in_spec"])[1]["children_spec"]
    parameters = call.get("forward_arg_names") or []
    inputs = [
        (parameters[at] if isinstance(at, int) and at < len(parameters) else f"input_{at}", *rest)
        for at, *rest in _places(positional, (), fields)
    ]
    inputs += _places(keywords, (), fields)
    outputs = list(_places(json.loads(call["out_spec"])[1], (), fields))

    def flat(shape: Any) -> str:
        return pytree.treespec_dumps(pytree.tree_structure(shape))

    call["in_spec"], call["out_spec"] = flat(((0,) * len(inputs), {})), flat((0,) * len(outputs))
    call["forward_arg_names"] = [f"input_{at}" for at in range(len(inputs))]
    module["module_call_graph"], module["treespec_namedtuple_fields"] = [root], {}

    def tensors_among(places: list[Place], side: str, *kinds: str) -> list[Place]:
        given = [spec[kind] for spec in specs[side] for kind in kinds if kind in spec]
        pairs = zip(places, given, strict=True)
        return [place for place, spec in pairs if "as_tensor" in spec.get("arg", {})]

    places: list[Any] = tensors_among(inputs, "input_specs", "user_input", "constant_input")
    names = [
        place[-1] if isinstance(place[-1], JaggedField) else name
        for place, name in zip(places, input_names(places), strict=True)
    ]
    return names, output_names(tensors_among(outputs, "output_specs", "user_output"))


class _Archive:
    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        check_uncompressed(archive)
        self._path, self._archive = path, archive
        self.members = {each.filename.partition("/")[2]: each for each in archive.infolist()}

    def read_json(self, name: str) -> Any:
        if name not in self.members:
            raise HotrowError(
                f"{self._path} has no {name}; save it again with PyTorch 2.9 or later"
            )
        return json.loads(self._archive.read(self.members[name]))

    def _span(self, name: str) -> range:
        member = self.members[name]
        with self._path.open("rb") as file:
            file.seek(member.header_offset)
            start = sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))) + file.tell()
        return range(start, start + member.file_size)

    def weights(self, kind: str, model: str) -> Iterator[tuple[Weight, bool]]:
        """Yield the "weights" or the "constants", each with whether it is a parameter."""
        entries = self.read_json(f"data/{kind}/{model}_{kind}_config.json")["config"]
        for name, entry in entries.items():
            if entry["use_pickle"] or not (meta := entry["tensor_meta"]):
                raise HotrowError(
                    f"{self._path}: {name} is a pickled object, and loading it could run code; "
                    "pass the live model to hotrow.convert instead"
                )
            dtype = serialize.deserialize_scalar_type(meta["dtype"])
            shape, strides = ([n["as_int"] for n in meta[key]] for key in ("sizes", "strides"))
            span, own = self._span(f"data/{kind}/{entry['path_name']}"), None
            if span or 0 in shape:
                first = meta["storage_offset"]["as_int"]
                own = StoredTensor.in_file(self._path, span, dtype, shape, strides, first)
            yield Weight([name], tuple(shape), dtype, own, kind == "weights"), entry["is_param"]


def read_program(
    path: Path, checkpoint: Path | None, attached: Collection[str], folder: Path | None
) -> TorchProgram:
    """With a `folder`, large weights are copied there. Without, they are mapped where they are."""
    if not path.is_file():
        raise HotrowError(f"{path}: cannot open: No such file or directory")
    source, files = (
        WeightSource(path, checkpoint, attached),
        WeightFolder(folder) if folder else None,
    )
    with wrapping_errors(path, "read the program"), zipfile.ZipFile(path) as zipped, quietly():
        archive = _Archive(path, zipped)
        models = [
            m[1] for name in archive.members if (m := re.fullmatch(r"models/(.*)\.json", name))
        ]
        if len(models) != 1:
            raise HotrowError(
                f"{path}: found {len(models)} exported programs, expected one from "
                "torch.export.save in PyTorch 2.9 or later; an AOTInductor package has none"
            )
        program = archive.read_json(f"models/{models[0]}.json")
        program["guards_code"] = []
        inputs, outputs = _flatten_signature(program["graph_module"])
        _make_safe(program, path)

        found = [
            pair for kind in ("weights", "constants") for pair in archive.weights(kind, *models)
        ]
        values = source.find([weight for weight, _ in found])
        state: dict[str, Any] = {}
        constants: dict[str, Any] = {}
        for weight, is_parameter in found:
            name, stored = weight.names[0], values[weight.names[0]]
            if files:
                tensor = load(weight, stored, files)
            else:
                assert stored is not None, "only an attached table is a stub"
                tensor = stored.whole()
            tensor = torch.nn.Parameter(tensor, False) if is_parameter else tensor
            (state if weight.is_saved else constants)[name] = tensor
        parsed = serialize._dict_to_dataclass(schema.ExportedProgram, program)
        exported = serialize.ExportedProgramDeserializer().deserialize(
            parsed, state, constants, b""
        )
        names, prefix = list(map(str, inputs)), ""
        if any(isinstance(each, JaggedField) for each in inputs):
            (exported, names), prefix = by_feature(exported, inputs), "model."
    outputs = [unlike_inputs(name, names) for name in outputs]
    return TorchProgram(path, exported, names, outputs, files, prefix)
