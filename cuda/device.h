// What all transports of a process share on one GPU: pooled events and the compute streams.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "api.h"

namespace smartmoe {

enum class Priority { kNormal, kHigh };

class Device {
 public:
  // Lives until the process ends: torch's allocator keeps the compute streams' handles in its cached blocks.
  static Device& of(int index);

  // Returns the compute stream that belongs to `caller`, after making it wait for the caller's work so far.
  // Because it serves only that caller and always starts with this wait, memory that it allocated and the caller
  // used can be freed at any time between a join and the next fork.
  Stream fork(Stream caller);

  // Makes `later` wait for the work queued so far on `earlier`.
  void order(Stream earlier, Stream later);

  // A stream that does not synchronise with stream 0. The device must be current.
  static Stream create_stream(Priority priority, const std::string& name);

  // Binds one of our own threads to this GPU. It must be the first thing that the thread does.
  void bind_thread() const;

  const int index;

 private:
  friend class Event;
  explicit Device(int index) : index(index) {}

  std::mutex mutex_;
  std::vector<RawEvent> idle_events_;
  std::map<Stream, Stream> compute_streams_;
};

// Makes a device current for a scope. Autograd calls us from its own threads, so every entry point needs one.
class OnDevice {
 public:
  explicit OnDevice(const Device& device);
  OnDevice(const OnDevice&) = delete;
  ~OnDevice();

 private:
  int wanted_, previous_;
};

// A point in a stream. A wait binds to the record that is current when it is queued, so the event behind it can go
// back to the pool as soon as nobody will queue another wait.
class Event {
 public:
  Event(Device& device, Stream stream);
  Event(const Event&) = delete;
  ~Event();

  void precede(Stream stream) const;
  bool reached() const;

 private:
  Device& device_;
  RawEvent event_ = nullptr;
};

}  // namespace smartmoe
