"""Our declarations of Triton's and ONNX Runtime's C interfaces, against their own headers.

The other tests run both libraries. These also catch a mistake that happens to do no harm there.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
# Two function types match if their arguments agree in size and in which of them are pointers.
PRELUDE = """
#include <cstddef>
#include <type_traits>
template <typename T> constexpr int kind = std::is_pointer_v<T> ? 0 : sizeof(T);
template <int...> struct Kinds {};
template <typename R, typename... A> Kinds<std::is_void_v<R>, kind<A>...> kinds_of(R (*)(A...));
#define MATCH(ours, theirs) \\
  static_assert(std::is_same_v<decltype(kinds_of(ours)), decltype(kinds_of(theirs))>, #ours);
"""


def find_header(variable, name):
    if variable not in os.environ:
        pytest.skip(f"point {variable} at a folder that holds {name}")
    return next(Path(os.environ[variable]).rglob(name))


def assert_compiles(source, *folders):
    includes = [f"-I{folder}" for folder in (ROOT / "plugin", ROOT / "serving", *folders)]
    command = ["g++", "-std=c++17", "-fsyntax-only", *includes, "-xc++", "-"]
    done = subprocess.run(command, input=PRELUDE + source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_tritons_backend_interface():
    header = find_header("TRITON_ROOT", "tritonbackend.h")
    ours = (
        (ROOT / "serving/backend/triton/api.h")
        .read_text()
        .replace('extern "C"', "inline namespace c")
    )
    names = re.findall(r"(TRITON\w+)\(", ours)
    assert len(names) > 20
    checks = [f"MATCH(&hotrow::triton::{name}, &::{name})" for name in names]
    constants = {
        "kInternalCode": "SERVER_ERROR_INTERNAL",
        "kInvalidArgumentCode": "SERVER_ERROR_INVALID_ARG",
        "kUnavailableCode": "SERVER_ERROR_UNAVAILABLE",
        "kCancelledCode": "SERVER_ERROR_CANCELLED",
        "kCpuMemory": "SERVER_MEMORY_CPU",
        "kGpuMemory": "SERVER_MEMORY_GPU",
        "kReleaseAll": "SERVER_REQUEST_RELEASE_ALL",
        "kFinalResponse": "SERVER_RESPONSE_COMPLETE_FINAL",
        **{f"kType{t}": f"SERVER_TYPE_{t.upper()}" for t in re.findall(r"kType(\w+)", ours)},
    }
    checks += [f"static_assert(hotrow::triton::{a} == TRITON{b});" for a, b in constants.items()]
    assert_compiles(f'#include "{header}"\n{ours}\n' + "\n".join(checks), header.parents[2])


def test_onnxruntimes_table_of_functions():
    header = find_header("ONNXRUNTIME_ROOT", "onnxruntime_c_api.h")
    ours = ROOT / "serving/backend/executor/onnxruntime_api.h"
    names = re.findall(r"(\w+)\{\d+\};", ours.read_text())
    assert len(names) > 20
    checks = [
        "template <typename S> S* pointer_to(hotrow::ort::Slot<S>);",
        "static_assert(offsetof(hotrow::ort::CustomOperator, compute) =="
        " offsetof(OrtCustomOp, KernelComputeV2));",
    ]
    for name in names:
        checks.append(
            f"static_assert(hotrow::ort::{name}.position * 8 == offsetof(OrtApi, {name}));"
        )
        checks.append(f"MATCH(pointer_to(hotrow::ort::{name}), OrtApi().{name})")
    assert_compiles(f'#include "{header}"\n#include "{ours}"\n' + "\n".join(checks))
