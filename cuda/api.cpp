#include "api.h"

#include <dlfcn.h>

namespace smartmoe {

Api api;

namespace {

// Given a bare name, dlopen returns the copy that torch has loaded already.
void* open_library(const std::string& name) {
  void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw Fault(dlerror());
  return library;
}

void* find(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (!symbol) throw Fault(dlerror());
  return symbol;
}

// torch's wheels bring NVTX without loading it: beside the runtime with CUDA 13, in a folder of its own with CUDA 12.
void* find_stream_namer(void* cuda_runtime) {
  if (void* symbol = dlsym(cuda_runtime, "nvtxNameCudaStreamA")) return symbol;
  Dl_info runtime;
  dladdr(find(cuda_runtime, "cudaGetDevice"), &runtime);
  std::string folder = runtime.dli_fname;
  folder.erase(folder.rfind('/') + 1);
  for (const char* path :
       {"libnvtx3interop.so.1", "../../nvtx/lib/libnvtx3interop.so.1", "../../nvtx/lib/libnvToolsExt.so.1"}) {
    if (void* nvtx = dlopen((folder + path).c_str(), RTLD_NOW | RTLD_LOCAL)) return dlsym(nvtx, "nvtxNameCudaStreamA");
  }
  return nullptr;
}

Api look_up(const std::string& cuda_runtime, const std::string& nccl) {
  Api found;
#define SMARTMOE_FIND(result, name, parameters) \
  found.name = reinterpret_cast<result(*) parameters>(find(library, #name));
  void* library = open_library(cuda_runtime);
  SMARTMOE_CUDA_CALLS(SMARTMOE_FIND)
  found.nvtxNameCudaStreamA = reinterpret_cast<decltype(found.nvtxNameCudaStreamA)>(find_stream_namer(library));
  library = open_library(nccl);
  SMARTMOE_NCCL_CALLS(SMARTMOE_FIND)
#undef SMARTMOE_FIND
  return found;
}

}  // namespace

void load_api(const std::string& cuda_runtime, const std::string& nccl) {
  if (!api.cudaGetDevice) api = look_up(cuda_runtime, nccl);
  int version = 0, devices = 0;
  NCCL_CALL(ncclGetVersion, &version);
  if (version < kOldestNccl) throw Fault("NCCL " + std::to_string(version) + " is older than 2.26");
  CUDA_CALL(cudaGetDeviceCount, &devices);
}

void check_cuda(int result, const char* call) {
  if (result == kSuccess) return;
  api.cudaGetLastError();  // or torch would blame its next kernel
  throw Fault(std::string(call) + " failed: " + api.cudaGetErrorString(result));
}

void check_nccl(int result, const char* call) {
  if (result == kSuccess || result == kNcclInProgress) return;
  const std::string detail = api.ncclGetLastError(nullptr);
  throw Fault(std::string(call) + " failed: " + api.ncclGetErrorString(result) +
              (detail.empty() ? "" : " (" + detail + ")"));
}

}  // namespace smartmoe
