"""Creates each plugin through a real registry, serialises it, and loads what it wrote.

Tests append this to a script that has imported a TensorRT as `trt` and loaded the library. Its
argument is a JSON file that gives the attributes of each plugin.
"""

import ctypes
import json
import sys
from pathlib import Path

import numpy as np

SLOT_OF_GET_FIELDS_TO_SERIALIZE = 8  # See recorded_abi.txt.
CHAR = 6


class Field(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int32),
        ("length", ctypes.c_int32),
    )


class Fields(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int32), ("fields", ctypes.POINTER(Field)))


def serialise(trt, plugin):
    """The bindings cannot ask a native plugin for its fields, so this goes through its vtable."""
    runtime = plugin.get_capability_interface(trt.PluginCapabilityType.RUNTIME)
    # pybind11 keeps the address of the C++ object just after the Python object's header.
    this = ctypes.c_void_p.from_address(id(runtime) + object.__basicsize__).value
    vtable = ctypes.POINTER(ctypes.c_void_p).from_address(this)
    method = ctypes.CFUNCTYPE(ctypes.POINTER(Fields), ctypes.c_void_p)
    written = method(vtable[SLOT_OF_GET_FIELDS_TO_SERIALIZE])(this).contents
    return {
        field.name.decode(): ctypes.string_at(field.data).decode()
        if field.type == CHAR
        else (ctypes.c_int32 * field.length).from_address(field.data)[:]
        for field in written.fields[: written.count]
    }


def create(trt, name, attributes, phase):
    """`name` is a plugin's name and, after a space, its version unless that is 1."""
    arrays = {
        key: np.frombuffer(value.encode() + b"\0", np.int8)
        if isinstance(value, str)
        else np.array(value, np.int32, ndmin=1)
        for key, value in attributes.items()
        if value is not None
    }
    types = {1: trt.PluginFieldType.CHAR, 4: trt.PluginFieldType.INT32}
    fields = [trt.PluginField(key, array, types[array.itemsize]) for key, array in arrays.items()]
    creator = trt.get_plugin_registry().get_creator(*[*name.split(), "1"][:2], "")
    return creator and creator.create_plugin("layer", trt.PluginFieldCollection(fields), phase)


def round_trip(trt, name, attributes):
    if (built := create(trt, name, attributes, trt.TensorRTPhase.BUILD)) is None:
        return None
    return serialise(trt, create(trt, name, serialise(trt, built), trt.TensorRTPhase.RUNTIME))


if __name__ == "__main__":
    given = json.loads(Path(sys.argv[1]).read_text())
    print(json.dumps({name: round_trip(globals()["trt"], name, given[name]) for name in given}))
