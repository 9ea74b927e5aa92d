"""Compiles the kernels of fused products, which serving/backend/product_launcher.h launches.

They are compiled apart from the graph, so that the launcher can choose a tile size for each batch.
"""

import importlib.util
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple, Self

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
_PROCESSORS, _WARPS = 132, 4
# In 16 bits, cuBLAS and a separate elementwise kernel are faster for a deeper product.
_DEEPEST_IN_16_BITS = 1024
_ROW_ALIGNMENT = 16


class Tiling(NamedTuple):
    rows: int
    columns: int
    step_bytes: int
    """How much of a row of x one step of the product takes."""
    stages: int
    registers: int | None = None
    is_persistent: bool = False


class Form(NamedTuple):
    """All that a kernel depends on apart from its tiling."""

    types: tuple[torch.dtype, ...]
    """The type of each of the kernel's matrices."""
    operands: int
    has_relu: bool


def tilings_for(form: Form, size: int, depth: int) -> list[tuple[int, Tiling]]:
    """List each tiling with the fewest rows for which it is used, from the largest down."""

    def from_tiles(count: int, tiling: Tiling) -> tuple[int, Tiling]:
        return count // -(-size // tiling.columns) * tiling.rows + 1, tiling

    is_deep = depth * form.types[0].itemsize > 512
    if form.operands:
        # Several tiles share a processor, so that one multiplies while another reads and writes.
        large = from_tiles(8 * _PROCESSORS, Tiling(128, 128, 128, 3))
        medium = from_tiles(_PROCESSORS // 2, Tiling(128, 64, 128, 3, registers=168))
        return [large, medium, (0, Tiling(64, 64, 128, 4))]
    is_fp8 = form.types[0] == torch.float8_e4m3fn
    wide = Tiling(128, 128, 128, 5, is_persistent=True) if is_fp8 else Tiling(128, 128, 128, 3)
    small = Tiling(64, 64, 256, 5) if is_deep else Tiling(64, 64, 128, 4)
    medium = from_tiles(_PROCESSORS // 2, Tiling(64, 128, 128, 4))
    return [from_tiles(3 * _PROCESSORS // 4, wide), medium, (0, small)]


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
    constants = {
        "operands": form.operands,
        "has_relu": form.has_relu,
        "is_persistent": tiling.is_persistent,
    }
    signature |= _SCALARS | dict.fromkeys(constants, "constexpr")
    divisors = {"factors": 16, "size": 8}
    facts = {(list(signature).index(k),): [["tt.divisibility", n]] for k, n in divisors.items()}
    return triton.compile(
        triton.compiler.ASTSource(fused_product, signature, constants, facts),
        GPUTarget("cuda", 10 * _HOPPER[0] + _HOPPER[1], 32),
        {"num_warps": _WARPS, "num_stages": tiling.stages, "maxnreg": tiling.registers},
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

    def __init__(self, folder: Path, processors: int) -> None:
        self._folder, self._processors = folder, processors
        self._numbers: dict[tuple[Form, int, int], int | None] = {}

    @classmethod
    def for_device(cls, folder: Path, device: torch.device) -> Self | None:
        if device.type != "cuda" or importlib.util.find_spec("triton") is None:
            return None
        gpu = torch.cuda.get_device_properties(device)
        return cls(folder, gpu.multi_processor_count) if (gpu.major, gpu.minor) == _HOPPER else None

    def number_of(self, call: ProductCall) -> int | None:
        """Return the number by which the launcher finds the call's kernels, if it has any."""
        size, depth = call.weight.shape
        # The output stands in for an operand that the product lacks.
        operands = [*(each.dtype for each in call.operands), call.dtype, call.dtype][:2]
        types = (call.x.dtype, call.weight.dtype, *operands, call.dtype)
        if not call.has_only_matrices or not set(types) <= _TYPES.keys():
            return None
        if call.x.dtype != torch.float8_e4m3fn and depth > _DEEPEST_IN_16_BITS:
            return None
        lengths = (depth, depth, size, size, size)
        if any(n * t.itemsize % _ROW_ALIGNMENT for n, t in zip(lengths, types, strict=True)):
            return None
        key = Form(types, len(call.operands), call.has_relu), size, depth
        if key not in self._numbers:
            self._numbers[key] = self._write(len(self._numbers), *key)
        return self._numbers[key]

    def _write(self, number: int, form: Form, size: int, depth: int) -> int | None:
        lines: list[str] = []
        for least_rows, tiling in tilings_for(form, size, depth):
            try:
                kernel = compile_kernel(form, tiling)
                _check_suits_launcher(kernel)
            except Exception as error:  # Triton's exceptions share no base class.
                logger.warning("a product is not fused, since its kernel failed: %s", error)
                return None
            file, facts = f"product-{number}-{len(lines)}.cubin", kernel.metadata
            (self._folder / file).write_bytes(kernel.asm["cubin"])
            fields = [file, facts.name, least_rows, tiling.rows, tiling.columns]
            fields += [
                self._processors if tiling.is_persistent else 0,
                32 * facts.num_warps,
                facts.shared,
            ]
            for descriptor in facts.tensordesc_meta:
                fields += [*descriptor["block_size"], descriptor["swizzle"]]
            lines.append(" ".join(map(str, fields)) + "\n")
        (self._folder / f"product-{number}.txt").write_text("".join(lines), encoding="utf-8")
        return number
