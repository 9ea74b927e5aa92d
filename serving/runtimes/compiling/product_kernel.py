"""The Triton kernel of a fused product. lowering/products.py defines what it computes.

cuBLASLt has no epilogue that multiplies by another matrix. Inductor's templates have, but they
give a product one tile size for all batches. In FP8, the tile that is fastest for 32,768 rows
needs nearly twice the time that a smaller one does for 512.
"""

import triton
import triton.language as tl


# Triton reads annotations as its own types, so the arguments have only those.
@triton.jit  # type: ignore[untyped-decorator]
def _compute_tile(  # type: ignore[no-untyped-def]
    tile,
    x,
    weight,
    multiplier,
    addend,
    out,
    factors,
    size,
    depth,
    operands: tl.constexpr,
    has_relu: tl.constexpr,
):
    # The matrices are tensor descriptors, which read zeros and write nothing past their edges.
    tile_rows: tl.constexpr = out.block_shape[0]
    tile_columns: tl.constexpr = out.block_shape[1]
    step: tl.constexpr = x.block_shape[1]
    # Neighbouring tiles share their rows of x, which therefore come from the L2 cache.
    across = tl.cdiv(size, tile_columns)
    row = tile // across * tile_rows
    column = tile % across * tile_columns

    sums = tl.zeros((tile_rows, tile_columns), tl.float32)
    for start in range(0, depth, step):
        sums = tl.dot(x.load([row, start]), weight.load([column, start]).T, sums)

    columns = column + tl.arange(0, tile_columns)
    result = sums * tl.load(factors + columns)[None, :] + tl.load(factors + size + columns)[None, :]
    if has_relu:
        result = tl.maximum(result, 0.0, propagate_nan=tl.PropagateNan.ALL)
    if operands > 0:
        # In 16 bits this takes half the registers. With mixed types, the scales need FP32's range.
        is_uniform: tl.constexpr = multiplier.dtype == out.dtype and addend.dtype == out.dtype
        half: tl.constexpr = tl.bfloat16 if out.dtype == tl.bfloat16 else tl.float16
        working: tl.constexpr = half if is_uniform else tl.float32
        result = result.to(working) * multiplier.load([row, column]).to(working)
        if operands > 1:
            scale = tl.load(factors + 2 * size).to(working)
            result += addend.load([row, column]).to(working) * scale
    # A conversion to FP8 saturates.
    out.store([row, column], result.to(out.dtype))


@triton.jit  # type: ignore[untyped-decorator]
def fused_product(  # type: ignore[no-untyped-def]
    x,
    weight,
    multiplier,
    addend,
    out,
    factors,
    rows,
    size,
    depth,
    operands: tl.constexpr,
    has_relu: tl.constexpr,
    is_persistent: tl.constexpr,
):
    first = tl.program_id(0)
    if is_persistent:
        # Each program takes many tiles, and loads the next one while it writes the last.
        tiles = tl.cdiv(rows, out.block_shape[0]) * tl.cdiv(size, out.block_shape[1])
        for tile in tl.range(first, tiles, tl.num_programs(0), flatten=True):
            _compute_tile(
                tile, x, weight, multiplier, addend, out, factors, size, depth, operands, has_relu
            )
    else:
        _compute_tile(
            first, x, weight, multiplier, addend, out, factors, size, depth, operands, has_relu
        )
