#include "backends/network/network.h"

#include "backends/network/recursive_doubling.h"
#include "backends/network/large_collectives.h"
#include "backends/network/network_p2p.h"

namespace rankwise::backends::network {
namespace {

class Network final : public Backend {
 public:
  Network(const Setup& setup, Options options)
      : options_(std::move(options)),
        monitor_(setup.monitor),
        post_(setup, options_.transport, options_.bell != nullptr ? *options_.bell : own_bell_),
        mesh_(setup, options_.transport),
        bulk_(mesh_) {
    if (options_.bell == nullptr) agreement_.emplace(mesh_, monitor_);
  }

  std::string name() const override { return options_.name; }
  Mail& mail() override { return post_; }
  /// The transport's thread needs a core too.
  bool crowded() const override { return true; }

  void wake() override {
    options_.transport->wake();
    post_.bell().ring();
  }

  void run(const Collective& call) override {
    monitor_.entered(call.signature);
    mesh_.begin(call.signature);
    try {
      if (!agreement_) agreement_.emplace(mesh_, monitor_);
      if (!agreement_->run(call)) bulk_.run(call);
    } catch (...) {
      // Only cutting the wires makes the transport let go of the caller's buffers.
      const Reentry uninterrupted;
      if (mesh_.busy()) mesh_.close();
      throw;
    }
  }

  void finish() override {
    post_.close();
    mesh_.close();
  }

 private:
  Options options_;
  Monitor& monitor_;
  Bell own_bell_;
  Post post_;
  Mesh mesh_;
  Bulk bulk_;
  std::optional<Agreement> agreement_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Setup& setup, Options options) {
  return std::make_unique<Network>(setup, std::move(options));
}

}  // namespace rankwise::backends::network
