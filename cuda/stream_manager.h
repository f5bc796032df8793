// One group's lanes, and what happens when they fail. After the first fault every call throws it.
#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <future>
#include <optional>

#include "lane.h"

namespace smartmoe {

class StreamManager {
 public:
  static constexpr int kLanes = 2;

  // `check_interrupt` is called now and then while the host waits, and ends the wait by throwing.
  StreamManager(int device, Seconds timeout, std::function<void()> check_interrupt);
  ~StreamManager();

  // All ranks of `group` call it together. It blocks the host for at most the timeout.
  void open(int lane, Group group, const UniqueId& id);

  // These two never block the host.
  std::unique_ptr<Event> start(int lane, const Exchange& exchange, Stream caller);
  void wait(const Event& done, Stream caller);

  void read(int lane, const Event& done, const char* source, char* destination, size_t bytes);

  // The watchdog, on a thread that the owner lends until a fault or `close`. Returns a fault that no call has
  // thrown. Aborting lets the kernels that wait behind a transfer run on garbage, so the owner must first see to it
  // that the host cannot use their results, and then call `abort`. If it does not, the abort comes a little later.
  std::optional<std::string> watch();

  // While the timeout is suspended a transfer may wait for any length of time. NCCL's own errors still end it.
  void suspend_timeout(bool suspended) { timeout_suspended_ = suspended; }

  void abort(const std::string& reason);

  // Lets the transfers in flight finish, since the peers need them, and then frees the lanes.
  void close();

 private:
  template <class Call>
  auto or_abort(Call call);
  void await(const std::function<bool()>& done);
  void throw_if_failed();
  void fail(const std::string& reason);
  bool any_busy();
  std::shared_ptr<Lane> opened(int lane);
  void begin_release();
  void finish_release();

  Device& device_;
  const Seconds timeout_;
  std::atomic<bool> timeout_suspended_ = false;
  const std::function<void()> check_interrupt_;

  std::mutex mutex_;  // for all below
  std::condition_variable changed_;
  std::array<std::shared_ptr<Lane>, kLanes> lanes_;
  std::optional<std::string> fault_;
  bool heard_ = false;  // the host knows of the fault
  bool closed_ = false;
  std::optional<std::promise<void>> may_release_{std::in_place};
  const std::shared_future<void> release_allowed_ = may_release_->get_future();
  std::vector<std::shared_future<void>> releases_;
};

}  // namespace smartmoe
