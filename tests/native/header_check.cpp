// Compiles only if every type, constant and call that cuda/api.h declares by hand agrees with NVIDIA's headers.
#include <cuda_runtime_api.h>

#include <type_traits>

#include "api.h"

// Take the calls' types now: nccl.h brings in cuda_runtime.h, which overloads some of them.
#define REAL_TYPE(result, name, parameters) using name##_type = decltype(name);
SMARTMOE_CUDA_CALLS(REAL_TYPE)

#include <nccl.h>
#include <nvtx3/nvToolsExtCudaRt.h>

SMARTMOE_NCCL_CALLS(REAL_TYPE)
SMARTMOE_NVTX_CALLS(REAL_TYPE)

using namespace smartmoe;

// How we spell each of their types: an enum as an int, and our own copies of two structs.
template <class T, class = void>
struct Ours {
  using type = T;
};
template <class T>
struct Ours<T, std::enable_if_t<std::is_enum_v<T>>> {
  static_assert(sizeof(T) == sizeof(int));
  using type = int;
};
template <class T>
struct Ours<T*> {
  using type = typename Ours<T>::type*;
};
template <class Result, class... Parameters>
struct Ours<Result(Parameters...)> {
  using type = typename Ours<Result>::type(typename Ours<Parameters>::type...);
};
template <>
struct Ours<ncclUniqueId> {
  using type = UniqueId;
};
template <>
struct Ours<ncclConfig_t> {
  using type = NcclConfig;
};

#define SAME_CALL(result, name, parameters) \
  static_assert(std::is_same_v<Ours<name##_type>::type, result parameters>, #name);
SMARTMOE_CUDA_CALLS(SAME_CALL)
SMARTMOE_NCCL_CALLS(SAME_CALL)
SMARTMOE_NVTX_CALLS(SAME_CALL)

static_assert(kSuccess == cudaSuccess && kSuccess == ncclSuccess);
static_assert(kNotReady == cudaErrorNotReady);
static_assert(kStreamNonBlocking == cudaStreamNonBlocking);
static_assert(kEventDisableTiming == cudaEventDisableTiming);
static_assert(kDeviceToHost == cudaMemcpyDeviceToHost);
static_assert(kNotCapturing == cudaStreamCaptureStatusNone);
static_assert(kCaptureModeRelaxed == cudaStreamCaptureModeRelaxed);
static_assert(kNcclInProgress == ncclInProgress);
static_assert(kNcclUint8 == ncclUint8);
static_assert(kNcclConfigVersion == NCCL_VERSION(2, 17, 0) && kOldestNccl == NCCL_VERSION(2, 26, 0));
static_assert(sizeof(UniqueId) == sizeof(ncclUniqueId) && alignof(UniqueId) == alignof(ncclUniqueId));

constexpr ncclConfig_t kTheirs = NCCL_CONFIG_INITIALIZER;
#define SAME_PLACE(field)                                                       \
  static_assert(offsetof(NcclConfig, field) == offsetof(ncclConfig_t, field) && \
                std::is_same_v<decltype(NcclConfig::field), decltype(ncclConfig_t::field)>)
#define SAME_FIELD(field) \
  SAME_PLACE(field);      \
  static_assert(NcclConfig().field == kTheirs.field)
SAME_PLACE(size);
SAME_PLACE(version);
SAME_FIELD(magic);
SAME_FIELD(blocking);
SAME_FIELD(cgaClusterSize);
SAME_FIELD(minCTAs);
SAME_FIELD(maxCTAs);
SAME_FIELD(netName);
static_assert(sizeof(NcclConfig) == offsetof(ncclConfig_t, splitShare), "NCCL copies `size` bytes over its defaults");
