// The calls of Triton's backend API that we use, in our own words, since no package ships its
// headers. The server provides them when it loads this library.
#pragma once

#include "triton/api.h"

namespace hotrow::triton {

struct BackendModel;
struct Instance;
struct RequestInput;
struct Response;
struct ResponseOutput;

constexpr int kInternalCode = 1, kInvalidArgumentCode = 3, kCancelledCode = 7;
constexpr int kCpuMemory = 0, kGpuMemory = 2;
constexpr uint32_t kReleaseAll = 1, kFinalResponse = 1;
constexpr int kTypeBool = 1, kTypeUint8 = 2, kTypeInt8 = 6, kTypeInt16 = 7, kTypeInt32 = 8,
              kTypeInt64 = 9, kTypeFp16 = 10, kTypeFp32 = 11, kTypeFp64 = 12, kTypeBytes = 13;

extern "C" {

Failure* TRITONSERVER_ErrorNew(int code, const char* message);
void TRITONSERVER_ErrorDelete(Failure* failure);

Failure* TRITONBACKEND_ModelName(BackendModel*, const char** name);
Failure* TRITONBACKEND_ModelVersion(BackendModel*, uint64_t* version);
Failure* TRITONBACKEND_ModelRepository(BackendModel*, int* kind, const char** folder);
Failure* TRITONBACKEND_ModelConfig(BackendModel*, uint32_t format, Message** config);
Failure* TRITONBACKEND_ModelState(BackendModel*, void** state);
Failure* TRITONBACKEND_ModelSetState(BackendModel*, void* state);

Failure* TRITONBACKEND_ModelInstanceModel(Instance*, BackendModel** model);
Failure* TRITONBACKEND_ModelInstanceReportStatistics(Instance*, Request*, bool succeeded,
                                                     uint64_t start, uint64_t compute_start,
                                                     uint64_t compute_end, uint64_t end);
Failure* TRITONBACKEND_ModelInstanceReportBatchStatistics(Instance*, uint64_t rows, uint64_t start,
                                                          uint64_t compute_start,
                                                          uint64_t compute_end, uint64_t end);

Failure* TRITONBACKEND_RequestInput(Request*, const char* name, RequestInput** input);
Failure* TRITONBACKEND_RequestOutputCount(Request*, uint32_t* count);
Failure* TRITONBACKEND_RequestOutputName(Request*, uint32_t index, const char** name);
Failure* TRITONBACKEND_RequestIsCancelled(Request*, bool* is_cancelled);
Failure* TRITONBACKEND_InferenceRequestTimeoutMicroseconds(Request*, uint64_t* timeout);
Failure* TRITONBACKEND_RequestRelease(Request*, uint32_t flags);

Failure* TRITONBACKEND_InputProperties(RequestInput*, const char** name, int* type,
                                       const int64_t** shape, uint32_t* rank, uint64_t* bytes,
                                       uint32_t* buffers);
Failure* TRITONBACKEND_InputBuffer(RequestInput*, uint32_t index, const void** data,
                                   uint64_t* bytes, int* memory, int64_t* device);

Failure* TRITONBACKEND_ResponseNew(Response** response, Request*);
Failure* TRITONBACKEND_ResponseSetIntParameter(Response*, const char* name, int64_t value);
Failure* TRITONBACKEND_ResponseOutput(Response*, ResponseOutput** output, const char* name,
                                      int type, const int64_t* shape, uint32_t rank);
Failure* TRITONBACKEND_OutputBuffer(ResponseOutput*, void** data, uint64_t bytes, int* memory,
                                    int64_t* device);
Failure* TRITONBACKEND_ResponseSend(Response*, uint32_t flags, Failure* failure);

}  // extern "C"
}  // namespace hotrow::triton
