// The kernel for the commonest pooled lookups.
#pragma once

#include "cuda/lookup/job.cuh"

namespace hotrow {

// Whether the kernel can take this job.
bool has_equal_bags(const Job& job);

// All the jobs of its launch must have this storage.
template <int MaxJobs>
Kernel<MaxJobs> equal_bags_kernel_for(Storage storage);

}  // namespace hotrow
