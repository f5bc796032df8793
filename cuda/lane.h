// A queue of transfers: one NCCL communicator and the stream that it runs on.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "progress.h"

namespace smartmoe {

// The ranks of one lane, and this rank's place among them.
struct Group {
  int rank, size;
};

// One all-to-all. Both buffers hold their rows in the order of the ranks.
struct Exchange {
  const char* outgoing;
  std::vector<size_t> sends;
  char* incoming;
  std::vector<size_t> receives;
  size_t row_bytes;
};

// Blocks until its argument returns true, or throws because waiting has become pointless.
using Await = std::function<void(const std::function<bool()>&)>;

class Lane {
 public:
  Lane(Device& device, Group group, int number);
  ~Lane();

  // Joins the communicator and exchanges a byte with every peer, since NCCL connects a pair inside its first
  // ncclGroupEnd. This is the one call that waits for the peers.
  void connect(const UniqueId& id);

  // Queues the exchange behind the work so far on `caller`, and returns the point at which it is done.
  std::unique_ptr<Event> start(const Exchange& exchange, Stream caller);

  // Copies device memory to the host as soon as `done`, whatever the caller's stream and the lane have queued since.
  void read(const Event& done, const char* source, char* destination, size_t bytes, const Await& await);

  // Whether a transfer is outstanding. Throws if it has failed, or has been stuck for longer than `timeout`.
  bool busy(Seconds timeout);

  // Both can block for long: see StreamManager::begin_release.
  void abort();
  void destroy();

 private:
  void launch(const Exchange& exchange);
  void await_queued();
  Communicator communicator() const;

  Device& device_;
  const Group group_;
  const std::unique_ptr<CUstream_st, int (*)(Stream)> stream_, reading_;
  Progress progress_;
  Memory warm_up_;
  std::vector<Memory> staging_;  // pinned; the last is the largest, and freeing the others would block
  size_t staging_bytes_ = 0;

  std::mutex calls_;  // a communicator takes calls from one thread at a time
  std::atomic<Communicator> communicator_ = nullptr;
};

}  // namespace smartmoe
