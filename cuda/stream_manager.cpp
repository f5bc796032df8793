#include "stream_manager.h"

#include <thread>
#include <utility>

namespace smartmoe {

namespace {

using namespace std::chrono_literals;

constexpr auto kWatchPeriod = 50ms;
constexpr auto kSpin = 2ms;  // the wait for the counts is on the critical path: poll flat out at first
constexpr auto kNap = 50us;  // and then at this pace
constexpr auto kInterruptPeriod = 20ms;
constexpr auto kTimeToHear = 200ms;    // for a host that is inside one of our calls
constexpr auto kTimeToInterrupt = 2s;  // for the owner, between `watch` and `abort`
constexpr auto kTimeToRelease = 3s;

// Runs a call that NCCL may block for ever on a thread that nobody has to join.
template <class Call>
std::shared_future<void> detached(const Device& device, Call call) {
  std::packaged_task<void()> task(std::move(call));
  std::shared_future<void> finished = task.get_future();
  std::thread([&device, task = std::move(task)]() mutable {
    device.bind_thread();
    task();
  }).detach();
  return finished;
}

}  // namespace

StreamManager::StreamManager(int device, Seconds timeout, std::function<void()> check_interrupt)
    : device_(Device::of(device)), timeout_(timeout), check_interrupt_(std::move(check_interrupt)) {}

StreamManager::~StreamManager() { abort("the transport was dropped"); }

// A call that throws leaves this rank out of step with its peers, whatever the cause, so it ends the transport.
template <class Call>
auto StreamManager::or_abort(Call call) {
  try {
    OnDevice scope(device_);
    return call();
  } catch (const Fault& fault) {
    abort(fault.what());
    std::lock_guard lock(mutex_);
    throw Fault(*fault_);  // the first, of which this one may be a consequence
  } catch (const std::exception&) {
    abort("the transport was interrupted");
    throw;
  }
}

void StreamManager::open(int number, Group group, const UniqueId& id) {
  or_abort([&] {
    throw_if_failed();
    auto lane = std::make_shared<Lane>(device_, group, number);
    {
      std::lock_guard lock(mutex_);
      lanes_.at(number) = lane;
    }
    const auto connected =
        detached(device_, [lane = std::move(lane), id]() mutable { std::exchange(lane, {})->connect(id); });
    const auto deadline = Clock::now() + timeout_;
    await([&] {
      if (Clock::now() > deadline) throw Fault("the ranks did not connect within the group's timeout");
      return connected.wait_for(0s) == std::future_status::ready;
    });
    connected.get();
  });
}

std::unique_ptr<Event> StreamManager::start(int lane, const Exchange& exchange, Stream caller) {
  return or_abort([&] { return opened(lane)->start(exchange, caller); });
}

void StreamManager::wait(const Event& done, Stream caller) {
  or_abort([&] {
    done.precede(caller);  // even after a fault: the buffers are about to be freed
    throw_if_failed();
  });
}

void StreamManager::read(int lane, const Event& done, const char* source, char* destination, size_t bytes) {
  const Await until = [this](const auto& reached) { await(reached); };
  or_abort([&] { opened(lane)->read(done, source, destination, bytes, until); });
}

void StreamManager::await(const std::function<bool()>& done) {
  const auto began = Clock::now();
  auto checked = began;
  while (true) {
    const bool finished = done();
    throw_if_failed();  // after `done`, since an aborted transfer finishes too
    if (finished) return;
    const auto now = Clock::now();
    if (now - checked > kInterruptPeriod) {
      check_interrupt_();
      checked = now;
    }
    if (now - began > kSpin) std::this_thread::sleep_for(kNap);
  }
}

std::optional<std::string> StreamManager::watch() {
  device_.bind_thread();
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, kWatchPeriod, [&] { return closed_ || fault_; })) {
    lock.unlock();
    try {
      any_busy();
    } catch (const Fault& fault) {
      fail(fault.what());
    }
    lock.lock();
  }
  if (changed_.wait_for(lock, kTimeToHear, [&] { return closed_ || heard_; })) return std::nullopt;
  begin_release();
  return fault_;
}

void StreamManager::abort(const std::string& reason) {
  fail(reason);
  {
    std::lock_guard lock(mutex_);
    heard_ = true;
    begin_release();
  }
  finish_release();
}

void StreamManager::close() {
  if (std::lock_guard lock(mutex_); heard_ || closed_) return;
  or_abort([&] { await([&] { return !any_busy(); }); });
  {
    std::lock_guard lock(mutex_);
    closed_ = true;
    begin_release();
  }
  finish_release();
}

// Each lane gets its own thread: freeing one waits for all kernels, the other's stalled one included. And we wait
// only so long, since NCCL also waits for the graphs that captured it and, unless aborting, for the node's ranks.
// The caller holds `mutex_`.
void StreamManager::begin_release() {
  changed_.notify_all();
  for (auto& lane : lanes_) {
    if (!lane) continue;
    auto release = [lane = std::move(lane), allowed = release_allowed_, failed = fault_.has_value()]() mutable {
      allowed.wait_for(kTimeToInterrupt);
      // Even a finished send may have its tail in NCCL's buffers, which an abort would drop.
      failed ? lane->abort() : lane->destroy();
      lane.reset();
    };
    releases_.push_back(detached(device_, std::move(release)));
  }
}

void StreamManager::finish_release() {
  std::unique_lock lock(mutex_);
  if (may_release_) std::exchange(may_release_, std::nullopt)->set_value();
  const auto releases = std::exchange(releases_, {});
  lock.unlock();
  const auto deadline = Clock::now() + kTimeToRelease;
  for (const auto& release : releases) release.wait_until(deadline);
}

void StreamManager::fail(const std::string& reason) {
  std::lock_guard lock(mutex_);
  if (!fault_) fault_ = reason;
  changed_.notify_all();
}

void StreamManager::throw_if_failed() {
  std::lock_guard lock(mutex_);
  if (fault_) throw Fault(*fault_);
}

bool StreamManager::any_busy() {
  std::unique_lock lock(mutex_);
  const auto lanes = lanes_;
  lock.unlock();
  bool busy = false;
  const Seconds timeout = timeout_suspended_ ? Seconds::max() : timeout_;
  for (const auto& lane : lanes) busy |= lane && lane->busy(timeout);
  return busy;
}

std::shared_ptr<Lane> StreamManager::opened(int lane) {
  throw_if_failed();
  std::lock_guard lock(mutex_);
  if (!lanes_.at(lane)) throw Fault("the transport is closed");
  return lanes_[lane];
}

}  // namespace smartmoe
