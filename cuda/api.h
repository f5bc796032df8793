// The few CUDA and NCCL calls that we make, declared by hand and looked up at run time, so that building needs no
// toolkit and one binary fits every torch. tests/native/header_check.cpp holds them against the real headers.
#pragma once

#include <climits>
#include <cstddef>
#include <stdexcept>
#include <string>

struct CUstream_st;
struct CUevent_st;
struct ncclComm;

namespace smartmoe {

using Stream = CUstream_st*;
using RawEvent = CUevent_st*;
using Communicator = ncclComm*;

constexpr int kSuccess = 0;  // in both libraries
constexpr int kNotReady = 600;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventDisableTiming = 2;
constexpr int kDeviceToHost = 2;
constexpr int kNotCapturing = 0;
constexpr int kCaptureModeRelaxed = 2;
constexpr int kNcclInProgress = 7;
constexpr int kNcclUint8 = 1;
constexpr int kNcclConfigVersion = 21700;
constexpr int kOldestNccl = 22600;  // the first that can keep several communicators' kernels in one order

struct UniqueId {
  char bytes[128];
};

// ncclConfig_t as of NCCL 2.17. Later versions see the size and fill in their defaults for the rest.
struct NcclConfig {
  size_t size = sizeof(NcclConfig);
  unsigned magic = 0xcafebeef;
  unsigned version = kNcclConfigVersion;
  int blocking = INT_MIN;
  int cgaClusterSize = INT_MIN;
  int minCTAs = INT_MIN;
  int maxCTAs = INT_MIN;
  const char* netName = nullptr;
};

#define SMARTMOE_CUDA_CALLS(X)                                   \
  X(int, cudaGetDeviceCount, (int*))                             \
  X(int, cudaGetDevice, (int*))                                  \
  X(int, cudaSetDevice, (int))                                   \
  X(int, cudaGetLastError, ())                                   \
  X(const char*, cudaGetErrorString, (int))                      \
  X(int, cudaDeviceGetStreamPriorityRange, (int*, int*))         \
  X(int, cudaStreamCreateWithPriority, (Stream*, unsigned, int)) \
  X(int, cudaStreamDestroy, (Stream))                            \
  X(int, cudaStreamSynchronize, (Stream))                        \
  X(int, cudaStreamWaitEvent, (Stream, RawEvent, unsigned))      \
  X(int, cudaStreamIsCapturing, (Stream, int*))                  \
  X(int, cudaThreadExchangeStreamCaptureMode, (int*))            \
  X(int, cudaEventCreateWithFlags, (RawEvent*, unsigned))        \
  X(int, cudaEventRecord, (RawEvent, Stream))                    \
  X(int, cudaEventQuery, (RawEvent))                             \
  X(int, cudaMalloc, (void**, size_t))                           \
  X(int, cudaFree, (void*))                                      \
  X(int, cudaHostAlloc, (void**, size_t, unsigned))              \
  X(int, cudaFreeHost, (void*))                                  \
  X(int, cudaMemsetAsync, (void*, int, size_t, Stream))          \
  X(int, cudaMemcpyAsync, (void*, const void*, size_t, int, Stream))

#define SMARTMOE_NCCL_CALLS(X)                                                     \
  X(int, ncclGetVersion, (int*))                                                   \
  X(const char*, ncclGetErrorString, (int))                                        \
  X(const char*, ncclGetLastError, (Communicator))                                 \
  X(int, ncclGetUniqueId, (UniqueId*))                                             \
  X(int, ncclCommInitRankConfig, (Communicator*, int, UniqueId, int, NcclConfig*)) \
  X(int, ncclCommGetAsyncError, (Communicator, int*))                              \
  X(int, ncclCommAbort, (Communicator))                                            \
  X(int, ncclCommDestroy, (Communicator))                                          \
  X(int, ncclGroupStart, ())                                                       \
  X(int, ncclGroupEnd, ())                                                         \
  X(int, ncclSend, (const void*, size_t, int, int, Communicator, Stream))          \
  X(int, ncclRecv, (void*, size_t, int, int, Communicator, Stream))

#define SMARTMOE_NVTX_CALLS(X) X(void, nvtxNameCudaStreamA, (Stream, const char*))

struct Api {
#define SMARTMOE_DECLARE(result, name, parameters) result(*name) parameters = nullptr;
  SMARTMOE_CUDA_CALLS(SMARTMOE_DECLARE)
  SMARTMOE_NCCL_CALLS(SMARTMOE_DECLARE)
  SMARTMOE_NVTX_CALLS(SMARTMOE_DECLARE)  // stays null where NVTX is not installed
#undef SMARTMOE_DECLARE
};

extern Api api;

// Anything that stops the transport: a failed call, or a peer that is gone or stalled.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Fills `api` from the two libraries, once, and checks that they can be used here.
void load_api(const std::string& cuda_runtime, const std::string& nccl);

void check_cuda(int result, const char* call);
void check_nccl(int result, const char* call);

#define CUDA_CALL(name, ...) ::smartmoe::check_cuda(::smartmoe::api.name(__VA_ARGS__), #name)
#define NCCL_CALL(name, ...) ::smartmoe::check_nccl(::smartmoe::api.name(__VA_ARGS__), #name)

}  // namespace smartmoe
