// A Triton backend that computes nothing, which shows the most that Triton itself can carry. It
// answers with one zero for each row of the input `numerical_features`.
#include <cstring>

#include "backend/triton/api.h"

namespace hotrow::triton {

extern "C" HOTROW_API Failure* TRITONBACKEND_ModelInstanceExecute(Instance* instance,
                                                                  Request** requests,
                                                                  uint32_t count) {
  for (Request** request = requests; request < requests + count; ++request) {
    RequestInput* input = nullptr;
    const int64_t* input_shape = nullptr;
    TRITONBACKEND_RequestInput(*request, "numerical_features", &input);
    TRITONBACKEND_InputProperties(input, nullptr, nullptr, &input_shape, nullptr, nullptr, nullptr);
    const int64_t shape[] = {input_shape[0], 1};
    const uint64_t bytes = shape[0] * sizeof(float);

    Response* response = nullptr;
    ResponseOutput* output = nullptr;
    void* data = nullptr;
    int memory = kCpuMemory;
    int64_t device = 0;
    TRITONBACKEND_ResponseNew(&response, *request);
    TRITONBACKEND_ResponseOutput(response, &output, "output_1", kTypeFp32, shape, 2);
    TRITONBACKEND_OutputBuffer(output, &data, bytes, &memory, &device);
    std::memset(data, 0, bytes);
    TRITONBACKEND_ResponseSend(response, kFinalResponse, nullptr);
    // perf_analyzer refuses a model that has no statistics.
    TRITONBACKEND_ModelInstanceReportStatistics(instance, *request, true, 0, 0, 0, 0);
    TRITONBACKEND_RequestRelease(*request, kReleaseAll);
  }
  return nullptr;
}

}  // namespace hotrow::triton
