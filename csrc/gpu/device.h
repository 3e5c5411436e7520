#pragma once

#include <cstddef>
#include <memory>
#include <string>

namespace rankwise::gpu {

/// A cudaStream_t. Null is the legacy default stream.
using Stream = void*;

/// cudaStreamPerThread, which names a different stream on each thread.
inline Stream per_thread_stream() { return reinterpret_cast<Stream>(2); }

/// Gives something back to its Device.
struct Release {
  class Device* device = nullptr;
  void (*give_back)(Device& device, void* handle, std::size_t bytes) = nullptr;
  std::size_t bytes = 0;

  void operator()(void* handle) const { give_back(*device, handle, bytes); }
};

using Owned = std::unique_ptr<void, Release>;

/// One GPU, through its primary context, which every framework shares. It lasts as long as the
/// process. Any thread may use it within a Scope, and a failure throws Error.
class Device {
 public:
  /// Makes the device current on this thread, and exempts the thread from the bans that a graph
  /// capture puts on all others.
  class Scope {
   public:
    explicit Scope(Device& device) : device_(device), saved_(device.enter()) {}
    ~Scope() { device_.leave(saved_); }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    Device& device_;
    int saved_;
  };

  virtual ~Device() = default;

  virtual int index() const = 0;
  /// Bytes that name this GPU in every process, however each numbers its GPUs.
  virtual std::string uuid() const = 0;

  /// A stream of high priority, which the default stream does not hold up.
  virtual Owned make_stream() = 0;
  virtual bool is_capturing(Stream stream) = 0;
  virtual void synchronize(Stream stream) = 0;

  /// Records an event that passes when the stream has done all that it has now.
  virtual Owned mark(Stream stream) = 0;
  /// The event must not have been recorded in a graph capture.
  virtual bool passed(const Owned& event) = 0;
  /// Makes the stream's later work wait for the event.
  virtual void follow(Stream stream, const Owned& event) = 0;

  /// These take effect in the stream's order. Either end of a copy may be pinned memory.
  virtual void copy(void* to, const void* from, std::size_t bytes, Stream stream) = 0;
  virtual void* allocate(std::size_t bytes, Stream stream) = 0;
  virtual void free(void* memory, Stream stream) = 0;

  /// Host memory that the GPU can copy to and from.
  virtual Owned pin(std::size_t bytes) = 0;

 private:
  virtual int enter() = 0;
  virtual void leave(int saved) noexcept = 0;
};

/// These load the driver on first use. They throw Error, saying what is missing, if there is no
/// GPU.
int count_devices();
Device& device(int index);

}  // namespace rankwise::gpu
