// Owns the backends inside and between hosts, and routes each call and each packet to them.

#include "backends/hierarchical/hierarchical.h"

#include "backends/hierarchical/leader_collectives.h"
#include "backends/hierarchical/striped_collectives.h"
#include "backends/hierarchical/stripes.h"
#include "backends/hierarchical/subgroup_adapter.h"

namespace rankwise::backends::hierarchical {
namespace {

using enum OpKind;

class HierarchicalBackend final : public Backend, private P2PChannel {
 public:
  HierarchicalBackend(const Setup& setup, std::span<const int> hosts, const Factories& factories)
      : monitor_(setup.monitor),
        layout_(setup.rank, hosts),
        host_(setup, "host " + std::to_string(layout_.host()), layout_.local_ranks()),
        leaders_(setup, "leaders", layout_.leaders()),
        intra_host_(factories.intra_host(host_.setup(setup))),
        direct_(factories.inter_host(setup, &intra_host_->p2p().event_count())),
        inter_host_(layout_.is_leader() ? factories.inter_host(leaders_.setup(setup), nullptr)
                                        : nullptr),
        stages_(layout_, monitor_, host_, *intra_host_, inter_host_.get()),
        leader_collectives_(stages_) {}

  std::string name() const override { return intra_host_->name() + "+" + direct_->name(); }
  P2PChannel& p2p() override { return *this; }
  WaitMode wait_mode() const override { return intra_host_->wait_mode(); }

  std::shared_ptr<std::byte> allocate(const Signature& call, std::size_t bytes) override {
    auto array = intra_host_->allocate(call, bytes);
    agree(call);  // If another host has failed, so does this call.
    return array;
  }

  void wake() override {
    intra_host_->wake();
    direct_->wake();
    if (inter_host_) inter_host_->wake();
  }

  void finish() override {
    direct_->finish();
    if (inter_host_) inter_host_->finish();
    intra_host_->finish();
  }

  void run(const Collective& call) override {
    monitor_.entered(call.signature);
    if (call.kind == Barrier) return agree(call.signature);
    if (call.kind == Gather || call.kind == Scatter || call.kind == AllToAll) {
      agree(call.signature);
      return go_direct(call);
    }
    if (!Stripes::suit(call, layout_)) return leader_collectives_.run(call);
    agree(call.signature);
    direct_->run_algorithm(call.signature, [&](network::PeerTable& peer_table) {
      run_striped(call, stages_, peer_table, scratch_);
    });
  }

 private:
  void agree(const Signature& call) {
    stages_.intra_host({Barrier, call});
    stages_.inter_host({Barrier, call});
    stages_.intra_host({Barrier, call});
  }

  /// In these calls each part has one receiver, so going through a leader would save nothing.
  void go_direct(const Collective& call) {
    const int me = layout_.rank();
    const auto run_among = [&](Backend& backend, int count, int root, auto rank_at) {
      sends_.assign(count, {});
      receives_.assign(count, {});
      for (int index = 0; index < count; ++index) {
        const std::optional<int> peer = rank_at(index);
        if (!peer) continue;
        if (call.passes(me, *peer))
          sends_[call.has_part_per_receiver() ? index : 0] = call.to(*peer);
        if (call.passes(*peer, me)) receives_[call.one_sender() ? 0 : index] = call.from(*peer);
      }
      backend.run({call.kind, call.signature, root, call.bytes, nullptr, nullptr, sends_.data(),
                   receives_.data()});
    };
    const std::vector<int>& here = layout_.local_ranks();
    if (call.kind == AllToAll || layout_.is_local(call.root)) {
      run_among(*intra_host_, static_cast<int>(here.size()), layout_.index_of(call.root),
                [&](int index) { return here[index]; });
    }
    run_among(*direct_, layout_.size(), call.root, [&](int rank) {
      return layout_.is_local(rank) ? std::nullopt : std::optional(rank);
    });
  }

  P2PChannel& channel_for(int peer) const {
    return layout_.is_local(peer) ? intra_host_->p2p() : direct_->p2p();
  }
  int address(int peer) const { return layout_.is_local(peer) ? layout_.index_of(peer) : peer; }

  std::size_t fragment_bytes(int peer, std::size_t message) const override {
    return channel_for(peer).fragment_bytes(address(peer), message);
  }
  std::size_t eager_bytes(int peer) const override {
    return channel_for(peer).eager_bytes(address(peer));
  }
  std::unique_ptr<DirectTransfer> start_send(int peer, const Packet& message) override {
    return channel_for(peer).start_send(address(peer), message);
  }
  std::unique_ptr<DirectTransfer> start_receive(int peer, Bytes room) override {
    return channel_for(peer).start_receive(address(peer), room);
  }
  std::unique_ptr<Loan> lend(int peer, ConstBytes payload) override {
    return channel_for(peer).lend(address(peer), payload);
  }
  bool borrow(int peer, std::uint64_t loan, Bytes room) override {
    return channel_for(peer).borrow(address(peer), loan, room);
  }
  bool try_send(int peer, const Packet& packet) override {
    return channel_for(peer).try_send(address(peer), packet);
  }
  std::optional<Packet> peek(int peer) override { return channel_for(peer).peek(address(peer)); }
  void pop(int peer) override { channel_for(peer).pop(address(peer)); }
  EventCount& event_count() override { return intra_host_->p2p().event_count(); }
  void prepare_to_sleep() override { direct_->p2p().prepare_to_sleep(); }

  Monitor& monitor_;
  HostLayout layout_;
  SubgroupAdapter host_;
  SubgroupAdapter leaders_;
  Scratch scratch_;  ///< It outlives the transfers that use it.
  std::unique_ptr<Backend> intra_host_;
  std::unique_ptr<network::NetworkBackend> direct_;  ///< It connects all ranks.
  std::unique_ptr<Backend> inter_host_;  ///< It connects the leaders, and is null elsewhere.
  Stages stages_;
  LeaderCollectives leader_collectives_;
  std::vector<ConstBytes> sends_;
  std::vector<Bytes> receives_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Setup& setup, std::span<const int> hosts,
                                      const Factories& factories) {
  return std::make_unique<HierarchicalBackend>(setup, hosts, factories);
}

}  // namespace rankwise::backends::hierarchical
