#include "backends/shm/shm.h"

#include "backends/shm/buffered_collectives.h"
#include "backends/shm/direct_collectives.h"
#include "backends/shm/p2p_rings.h"
#include "backends/shm/segment.h"

namespace rankwise::backends::shm {
namespace {

class ShmBackend final : public Backend {
 public:
  ShmBackend(const Setup& setup, WaitMode known)
      : segment_(setup, known),
        steps_(setup.rank, segment_.localities(), segment_.steps(), setup.monitor,
               choose_wait_mode(segment_.resources())),
        rings_(setup.rank, setup.size, segment_.rings(), arrays_) {}

  std::string name() const override { return "shm"; }
  P2PChannel& p2p() override { return rings_; }
  WaitMode wait_mode() const override { return steps_.wait_mode(); }
  TimestampHook* timestamp_hook() override { return &steps_.timestamp_hook(); }

  void run(const Collective& call) override {
    const bool may_be_direct =
        arrays_.in_use() && steps_.size() > 1 && call.input_bytes(steps_.size()) >= kMinDirectBytes;
    if (!may_be_direct || !direct_.try_run(call)) run_buffered(steps_, call);
  }

  std::shared_ptr<std::byte> allocate(const Signature& call, std::size_t bytes) override {
    return arrays_.allocate(steps_, call, bytes);
  }

  void wake() override {
    segment_.steps().event_count.notify();
    rings_.event_count().notify();
  }

 private:
  Segment segment_;
  StepBarrier steps_;
  SharedArrays arrays_;
  DirectCollectives direct_{steps_, arrays_, segment_.revocation()};
  P2PRings rings_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Setup& setup, WaitMode known) {
  return std::make_unique<ShmBackend>(setup, known);
}

}  // namespace rankwise::backends::shm
