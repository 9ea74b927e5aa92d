"""Compiles the kernels of fused products, which serving/backend/product_launcher.h launches.

They are compiled apart from the graph, so that the launcher can choose a tile size for each batch.
"""

import importlib.util
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hotrow.serving.runtimes.lowering.products import ProductCall

logger = logging.getLogger(__name__)

# The tiles were measured on this architecture. Any other uses PyTorch's own products.
_HOPPER = (9, 0)
_TYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float8_e4m3fn: "fp8e4nv"}
_MATRICES = ("x", "weight", "multiplier", "addend", "out")
_SCALARS = {"factors": "*fp32", "rows": "i32", "size": "i32", "depth": "i32"}
# The launcher passes each matrix as five parameters, and two null pointers for scratch memory.
_PARAMETERS = 5 * len(_MATRICES) + len(_SCALARS) + 2
_PROCESSORS = 132
_ROW_ALIGNMENT = 16


class Tiling(NamedTuple):
    rows: int
    columns: int
    step_bytes: int
    """How much of a row of x one step of the product takes."""
    warps: int
    stages: int
    registers: int | None = None


class Form(NamedTuple):
    """All that a kernel depends on apart from its tiling."""

    types: tuple[torch.dtype, ...]
    """The type of each of the kernel's matrices."""
    operands: int
    has_relu: bool


def tilings_for(form: Form, size: int) -> list[tuple[int, Tiling]]:
    """List each tiling with the fewest rows for which it is used, from the largest down."""
    large = Tiling(128, 128, 128, 4, 3) if form.operands else Tiling(128, 256, 128, 8, 4)
    if size <= 128:
        large = Tiling(128, 128, 128, 4, 3)
    across = -(-size // large.columns)
    return [(_PROCESSORS // across * large.rows, large), (0, Tiling(64, 64, 128, 4, 4))]


def compile_kernel(form: Form, tiling: Tiling) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget

    from hotrow.serving.runtimes.compiling.product_kernel import fused_product

    step = tiling.step_bytes // form.types[0].itemsize
    blocks = [[tiling.rows, step], [tiling.columns, step], *[[tiling.rows, tiling.columns]] * 3]
    signature = {
        name: f"tensordesc<{_TYPES[dtype]}{block}>"
        for name, dtype, block in zip(_MATRICES, form.types, blocks, strict=True)
    }
    constants = {"operands": form.operands, "has_relu": form.has_relu}
    signature |= _SCALARS | dict.fromkeys(constants, "constexpr")
    divisors = {"factors": 16, "size": 8}
    facts = {(list(signature).index(k),): [["tt.divisibility", n]] for k, n in divisors.items()}
    return triton.compile(
        triton.compiler.ASTSource(fused_product, signature, constants, facts),
        GPUTarget("cuda", 10 * _HOPPER[0] + _HOPPER[1], 32),
        {"num_warps": tiling.warps, "num_stages": tiling.stages, "maxnreg": tiling.registers},
    )


def _check_suits_launcher(kernel: Any) -> None:
    """How a kernel takes its arguments is no part of Triton's interface, so it is checked."""
    entry = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.DOTALL)
    descriptors = getattr(kernel.metadata, "tensordesc_meta", None) or ()
    if not (
        entry is not None
        and entry[1].count(".param") == _PARAMETERS
        and len(descriptors) == len(_MATRICES)
        and not kernel.metadata.global_scratch_size
    ):
        raise ValueError("this release of Triton passes its arguments in another way")


class ProductKernels:
    """Writes kernels into the folder of a cache entry."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._numbers: dict[tuple[Form, int], int | None] = {}

    @staticmethod
    def can_run_on(device: torch.device) -> bool:
        return (
            device.type == "cuda"
            and torch.cuda.get_device_capability(device) == _HOPPER
            and importlib.util.find_spec("triton") is not None
        )

    def number_of(self, call: ProductCall) -> int | None:
        """Return the number by which the launcher finds the call's kernels, if it has any."""
        size, depth = call.weight.shape
        # The output stands in for an operand that the product lacks.
        operands = [*(each.dtype for each in call.operands), call.dtype, call.dtype][:2]
        types = (call.x.dtype, call.weight.dtype, *operands, call.dtype)
        if not call.has_only_matrices or not set(types) <= _TYPES.keys():
            return None
        lengths = (depth, depth, size, size, size)
        if any(n * t.itemsize % _ROW_ALIGNMENT for n, t in zip(lengths, types, strict=True)):
            return None
        key = Form(types, len(call.operands), call.has_relu), size
        if key not in self._numbers:
            self._numbers[key] = self._write(len(self._numbers), *key)
        return self._numbers[key]

    def _write(self, number: int, form: Form, size: int) -> int | None:
        lines: list[str] = []
        for least_rows, tiling in tilings_for(form, size):
            try:
                kernel = compile_kernel(form, tiling)
                _check_suits_launcher(kernel)
            except Exception as error:  # Triton's exceptions share no base class.
                logger.warning("a product is not fused, since its kernel failed: %s", error)
                return None
            file, facts = f"product-{number}-{len(lines)}.cubin", kernel.metadata
            (self._folder / file).write_bytes(kernel.asm["cubin"])
            fields = [file, facts.name, least_rows, tiling.rows, tiling.columns]
            fields += [32 * facts.num_warps, facts.shared]
            for descriptor in facts.tensordesc_meta:
                fields += [*descriptor["block_size"], descriptor["swizzle"]]
            lines.append(" ".join(map(str, fields)) + "\n")
        (self._folder / f"product-{number}.txt").write_text("".join(lines), encoding="utf-8")
        return number
