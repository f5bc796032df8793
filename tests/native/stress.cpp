// Drives the stream manager from several threads, through every way in which it can end, for the sanitizers.
// Each handle of the stub below is a plain heap object, so a leak, a use after free or an unlocked use shows.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "api.cpp"
#include "device.cpp"
#include "lane.cpp"
#include "progress.cpp"
#include "stream_manager.cpp"

using namespace smartmoe;
using namespace std::chrono_literals;

struct CUstream_st {};
struct CUevent_st {
  int records = 0;
};
struct ncclComm {
  int calls = 0;
};

std::atomic<bool> stalled, hanging_in_connect, interrupted;
std::atomic<int> remote_error, live_streams, live_communicators;

void stub_cuda() {
  const auto succeed = [](auto...) { return 0; };
  const auto zero = [](auto... out) { return (*std::get<sizeof...(out) - 1>(std::tuple(out...)) = 0); };
  api.cudaGetDevice = zero;
  api.cudaStreamIsCapturing = zero;
  api.cudaSetDevice = succeed;
  api.cudaGetLastError = succeed;
  api.cudaDeviceGetStreamPriorityRange = succeed;
  api.cudaThreadExchangeStreamCaptureMode = succeed;
  api.cudaStreamSynchronize = succeed;
  api.cudaStreamWaitEvent = succeed;
  api.cudaStreamCreateWithPriority = [](Stream* out, unsigned, int) {
    return *out = new CUstream_st, ++live_streams, 0;
  };
  api.cudaStreamDestroy = [](Stream stream) { return delete stream, --live_streams, 0; };
  api.cudaEventCreateWithFlags = [](RawEvent* out, unsigned) { return *out = new CUevent_st, 0; };
  api.cudaEventRecord = [](RawEvent event, Stream) { return ++event->records, 0; };
  api.cudaEventQuery = [](RawEvent event) { return event->records && stalled ? kNotReady : 0; };
  api.cudaMalloc = [](void** out, size_t bytes) { return *out = std::calloc(bytes, 1), 0; };
  api.cudaHostAlloc = [](void** out, size_t bytes, unsigned) { return api.cudaMalloc(out, bytes); };
  api.cudaFree = api.cudaFreeHost = [](void* memory) { return std::free(memory), 0; };
  api.cudaMemsetAsync = [](void* to, int value, size_t bytes, Stream) { return std::memset(to, value, bytes), 0; };
  api.cudaMemcpyAsync = [](void* to, const void* from, size_t bytes, int, Stream) {
    return std::memcpy(to, from, bytes), 0;
  };
}

void stub_nccl() {
  static thread_local const void* sent;
  api.ncclGetErrorString = [](int) { return "remote error"; };
  api.ncclGetLastError = [](Communicator) { return ""; };
  api.ncclGroupStart = api.ncclGroupEnd = [] { return 0; };
  api.ncclCommInitRankConfig = [](Communicator* out, int, UniqueId, int, NcclConfig*) {
    while (hanging_in_connect) std::this_thread::sleep_for(1ms);
    return *out = new ncclComm, ++live_communicators, 0;
  };
  api.ncclCommAbort = api.ncclCommDestroy = [](Communicator comm) { return delete comm, --live_communicators, 0; };
  api.ncclCommGetAsyncError = [](Communicator comm, int* state) { return ++comm->calls, *state = remote_error, 0; };
  api.ncclSend = [](const void* from, size_t, int, int, Communicator comm, Stream) {
    return ++comm->calls, sent = from, 0;
  };
  api.ncclRecv = [](void* to, size_t bytes, int, int, Communicator comm, Stream) {
    return ++comm->calls, std::memcpy(to, sent, bytes), 0;
  };
}

void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::abort();
}

// What a call throws, or nothing.
template <class Call>
std::string thrown_by(Call call) {
  try {
    call();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "";
}

void step(StreamManager& manager, int lane, size_t rows) {
  std::vector<char> outgoing(2 * rows, char(rows)), incoming(2 * rows), seen(2 * rows);
  const Stream compute = Device::of(0).fork(nullptr);
  const auto done = manager.start(lane, {outgoing.data(), {rows, rows}, incoming.data(), {rows, rows}, 1}, compute);
  manager.wait(*done, compute);
  manager.read(lane, *done, incoming.data(), seen.data(), seen.size());
  require(seen == outgoing, "the rows arrive");
  Device::of(0).order(compute, nullptr);
}

// Runs steps on both lanes while the watchdog watches, calls `disturb`, and expects both hosts to end with `ending`.
template <class Disturb>
void run(Seconds timeout, const std::string& ending, Disturb disturb) {
  stalled = interrupted = false;
  remote_error = 0;
  StreamManager manager(0, timeout, [] {
    if (interrupted) throw std::logic_error("interrupted");
  });
  std::thread watchdog([&] { manager.watch(); });
  const auto host = [&](int lane) {
    const std::string ended = thrown_by([&] {
      manager.open(lane, {0, 2}, {});
      for (size_t turn = 0; !ending.empty() || turn < 300; ++turn) step(manager, lane, 1 + turn * turn % 90000);
    });
    require(ending.empty() ? ended.empty() : ended.find(ending) != std::string::npos, (ending + ": " + ended).c_str());
  };
  std::thread forward(host, 0), backward(host, 1);
  std::this_thread::sleep_for(60ms);
  disturb(manager);
  forward.join();
  backward.join();
  manager.close();
  watchdog.join();
}

int main() {
  stub_cuda();
  stub_nccl();
  run(60s, "", [](auto&) {});
  for (int round = 0; round < 5; ++round) run(60s, "given up", [](auto& manager) { manager.abort("given up"); });
  run(0.1s, "timeout", [](auto&) { stalled = true; });
  run(60s, "remote error", [](auto&) { stalled = true, remote_error = 6; });
  run(60s, "interrupted", [](auto&) { stalled = interrupted = true; });
  hanging_in_connect = true;
  run(0.1s, "did not connect", [](auto&) {});
  hanging_in_connect = false;  // the abandoned threads now get their communicators, and must free them
  for (int wait = 0; wait < 5000 && live_streams > 1; ++wait) std::this_thread::sleep_for(1ms);
  require(live_streams == 1 && live_communicators == 0, "only the compute stream is left");
  std::this_thread::sleep_for(50ms);  // for the last detached thread to return
}
