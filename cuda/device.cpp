#include "device.h"

namespace smartmoe {

Device& Device::of(int index) {
  static std::mutex mutex;
  static auto& devices = *new std::map<int, Device*>;
  std::lock_guard lock(mutex);
  Device*& device = devices[index];
  if (!device) device = new Device(index);
  return *device;
}

Stream Device::fork(Stream caller) {
  OnDevice scope(*this);
  std::unique_lock lock(mutex_);
  Stream& compute = compute_streams_[caller];
  if (!compute) compute = create_stream(Priority::kNormal, "smartmoe compute");
  lock.unlock();
  order(caller, compute);
  return compute;
}

void Device::order(Stream earlier, Stream later) {
  OnDevice scope(*this);
  Event(*this, earlier).precede(later);
}

Stream Device::create_stream(Priority priority, const std::string& name) {
  int least = 0, greatest = 0;
  CUDA_CALL(cudaDeviceGetStreamPriorityRange, &least, &greatest);
  Stream stream = nullptr;
  CUDA_CALL(cudaStreamCreateWithPriority, &stream, kStreamNonBlocking, priority == Priority::kHigh ? greatest : least);
  if (api.nvtxNameCudaStreamA) api.nvtxNameCudaStreamA(stream, name.c_str());
  return stream;
}

void Device::bind_thread() const {
  // This comes first, since any other call would open a context on GPU 0. If it fails, so does the thread's next call.
  api.cudaSetDevice(index);
  // In the default mode, a query or a free on this thread would spoil a graph that another thread is capturing.
  int mode = kCaptureModeRelaxed;
  api.cudaThreadExchangeStreamCaptureMode(&mode);
}

OnDevice::OnDevice(const Device& device) : wanted_(device.index) {
  CUDA_CALL(cudaGetDevice, &previous_);
  if (previous_ != wanted_) CUDA_CALL(cudaSetDevice, wanted_);
}

OnDevice::~OnDevice() {
  if (previous_ != wanted_) api.cudaSetDevice(previous_);
}

Event::Event(Device& device, Stream stream) : device_(device) {
  {
    std::lock_guard lock(device.mutex_);
    if (!device.idle_events_.empty()) {
      event_ = device.idle_events_.back();
      device.idle_events_.pop_back();
    }
  }
  if (!event_) CUDA_CALL(cudaEventCreateWithFlags, &event_, kEventDisableTiming);
  CUDA_CALL(cudaEventRecord, event_, stream);
}

Event::~Event() {
  std::lock_guard lock(device_.mutex_);
  device_.idle_events_.push_back(event_);
}

void Event::precede(Stream stream) const {
  OnDevice scope(device_);
  CUDA_CALL(cudaStreamWaitEvent, stream, event_, 0);
}

bool Event::reached() const {
  const int result = api.cudaEventQuery(event_);
  if (result == kNotReady) {
    api.cudaGetLastError();
    return false;
  }
  check_cuda(result, "cudaEventQuery");
  return true;
}

}  // namespace smartmoe
