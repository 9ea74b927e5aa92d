// Brings a cache to the host table's next generation, wholly on the GPU and while lookups run.
#pragma once

#include "cuda/kernels/admission_round.h"

namespace hotrow {

// `view.epoch` is the new one, and `count` the length of the host's list of changes for it. When
// the work is done, no lookup can read a row of the old generation.
void run_update_async(const AdmissionView& view, uint32_t count, Stream stream);

void load_update_kernels();

}  // namespace hotrow
