#include "lane.h"

#include <algorithm>
#include <cstring>
#include <thread>

namespace smartmoe {

namespace {

// A block of NCCL's kernel fills an SM. Its default of 32 takes a quarter of an H100 from the experts, and our two
// lanes must fit beside DDP's or FSDP's kernel. NCCL rounds up to a power of two, and NCCL_MAX_CTAS overrides us.
// The experts' GEMMs leave as many SMs free: EXCHANGE_SMS in smartmoe/experts/reserved_sms.py.
constexpr int kMaxCtas = 16;
constexpr size_t kFirstStagingBytes = 1 << 16;
constexpr Seconds kPatienceWithCall{1};

bool capturing(Stream stream) {
  int status = kNotCapturing;
  CUDA_CALL(cudaStreamIsCapturing, stream, &status);
  return status != kNotCapturing;
}

}  // namespace

Lane::Lane(Device& device, Group group, int number)
    : device_(device),
      group_(group),
      stream_(Device::create_stream(Priority::kHigh, "smartmoe NCCL lane " + std::to_string(number)),
              api.cudaStreamDestroy),
      reading_(Device::create_stream(Priority::kHigh, "smartmoe counts to host"), api.cudaStreamDestroy),
      progress_(device, stream_.get()),
      warm_up_(device_memory(2 * group.size)) {}

Lane::~Lane() {
  abort();  // a connection that came about after we had given up on it
  api.cudaStreamSynchronize(stream_.get());
  api.cudaStreamSynchronize(reading_.get());
}

void Lane::connect(const UniqueId& id) {
  // A blocking communicator launches on the calling thread. A non-blocking one starts a thread for every launch,
  // which costs time and hides from a profiler which range the kernel belongs to.
  NcclConfig config;
  config.maxCTAs = kMaxCtas;
  // By default a cluster of four blocks needs four free SMs next to each other, and the GEMMs may leave scattered ones.
  config.cgaClusterSize = 0;
  Communicator joined = nullptr;
  NCCL_CALL(ncclCommInitRankConfig, &joined, group_.size, id, group_.rank, &config);
  std::lock_guard lock(calls_);
  communicator_ = joined;
  await_queued();
  const std::vector<size_t> one_each(group_.size, 1);
  launch({warm_up_.get(), one_each, warm_up_.get() + group_.size, one_each, 1});
  CUDA_CALL(cudaStreamSynchronize, stream_.get());
}

std::unique_ptr<Event> Lane::start(const Exchange& exchange, Stream caller) {
  const size_t ranks = group_.size;
  if (exchange.sends.size() != ranks || exchange.receives.size() != ranks) throw Fault("expected a count per rank");
  const bool captured = capturing(caller);
  device_.order(caller, stream_.get());
  std::lock_guard lock(calls_);
  progress_.before_transfer(captured);
  launch(exchange);
  progress_.after_transfer(captured);
  return std::make_unique<Event>(device_, stream_.get());
}

void Lane::launch(const Exchange& exchange) {
  const Communicator comm = communicator();
  const char* outgoing = exchange.outgoing;
  char* incoming = exchange.incoming;
  NCCL_CALL(ncclGroupStart);
  for (int peer = 0; peer < group_.size; ++peer) {
    // NCCL does not drop an empty message, so both sides leave it out. A failure here comes back from ncclGroupEnd.
    const size_t sent = exchange.sends[peer] * exchange.row_bytes;
    const size_t received = exchange.receives[peer] * exchange.row_bytes;
    if (sent) api.ncclSend(outgoing, sent, kNcclUint8, peer, comm, stream_.get());
    if (received) api.ncclRecv(incoming, received, kNcclUint8, peer, comm, stream_.get());
    outgoing += sent;
    incoming += received;
  }
  const int result = api.ncclGroupEnd();
  check_nccl(result, "ncclGroupEnd");
  if (result == kNcclInProgress) await_queued();
}

// With NCCL_COMM_BLOCKING=0 a call returns before its kernel is queued, and an event recorded then would miss it.
void Lane::await_queued() {
  int state = kNcclInProgress;
  while (state == kNcclInProgress) {
    std::this_thread::yield();
    NCCL_CALL(ncclCommGetAsyncError, communicator(), &state);
  }
  check_nccl(state, "NCCL");
}

void Lane::read(const Event& done, const char* source, char* destination, size_t bytes, const Await& await) {
  if (bytes > staging_bytes_) {
    const size_t enough = std::max(2 * bytes, kFirstStagingBytes);
    staging_.push_back(pinned_memory(enough));
    staging_bytes_ = enough;
  }
  done.precede(reading_.get());
  CUDA_CALL(cudaMemcpyAsync, staging_.back().get(), source, bytes, kDeviceToHost, reading_.get());
  const Event copied(device_, reading_.get());
  await([&] { return copied.reached(); });
  std::memcpy(destination, staging_.back().get(), bytes);
}

bool Lane::busy(Seconds timeout) {
  // An idle communicator is not asked for errors: a peer that has finished and left is no fault.
  const auto stuck = progress_.stuck_for();
  if (!stuck) return false;
  if (std::unique_lock lock(calls_, std::try_to_lock); lock) {
    int state = kSuccess;
    NCCL_CALL(ncclCommGetAsyncError, communicator(), &state);
    check_nccl(state, "a transfer");
  }
  if (*stuck > timeout) throw Fault("a transfer did not finish within the group's timeout");
  return true;
}

void Lane::abort() {
  // A launch blocks once the queue behind a stalled transfer is full. Only the abort can free it, so do not insist.
  std::unique_lock lock(calls_, std::defer_lock);
  const auto deadline = Clock::now() + kPatienceWithCall;
  while (!lock.try_lock() && Clock::now() < deadline) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  const Communicator taken = communicator_.exchange(nullptr);
  if (lock) lock.unlock();
  if (taken) api.ncclCommAbort(taken);
}

void Lane::destroy() {
  std::unique_lock lock(calls_);
  const Communicator taken = communicator_.exchange(nullptr);
  lock.unlock();
  if (taken) api.ncclCommDestroy(taken);
}

Communicator Lane::communicator() const {
  const Communicator open = communicator_;
  if (!open) throw Fault("the communicator is closed");
  return open;
}

}  // namespace smartmoe
