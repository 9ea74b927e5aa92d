#pragma once

#include "cuda/cache/cache.h"

namespace hotrow {

// The baseline for benchmarks: rows are copied as stored, by position, with no index, no counters
// and no reader registration. It is here so that it is launched the same way as a lookup. A
// position below `gpu_row_count` is in `gpu_rows`; any other, minus that count, is a row of the
// cache's pinned host table.
HOTROW_API void plain_gather_async(const Cache& cache, const void* gpu_rows, int64_t gpu_row_count,
                                   const int64_t* positions, int64_t count, void* out,
                                   Stream stream);

}  // namespace hotrow
