// Owns the backends of both levels, and sends each call and each record on its way.

#include "backends/hierarchical/hierarchical.h"

#include "backends/hierarchical/leader_collectives.h"
#include "backends/hierarchical/subgroup_adapter.h"

namespace rankwise::backends::hierarchical {
namespace {

using enum OpKind;

class Hierarchy final : public Backend, private Mail {
 public:
  Hierarchy(const Setup& setup, std::span<const int> hosts, const Makers& makers)
      : monitor_(setup.monitor),
        layout_(setup.rank, hosts),
        host_(setup, "host " + std::to_string(layout_.host()), layout_.neighbours()),
        leaders_(setup, "leaders", layout_.leaders()),
        inside_(makers.inside(host_.setup(setup))),
        direct_(makers.between(setup, &inside_->mail().bell())),
        between_(layout_.leads() ? makers.between(leaders_.setup(setup), nullptr) : nullptr),
        levels_(layout_, monitor_, host_, *inside_, between_.get()),
        funnel_(levels_) {}

  std::string name() const override { return inside_->name() + "+" + direct_->name(); }
  Mail& mail() override { return *this; }
  bool crowded() const override { return inside_->crowded(); }

  void wake() override {
    inside_->wake();
    direct_->wake();
    if (between_) between_->wake();
  }

  void finish() override {
    direct_->finish();
    if (between_) between_->finish();
    inside_->finish();
  }

  void run(const Collective& call) override {
    monitor_.entered(call.signature);
    switch (call.kind) {
      case Barrier:
        return agree(call.signature);
      case Broadcast:
        return funnel_.broadcast(call);
      case AllGather:
        return funnel_.all_gather(call);
      case AllReduce:
      case Reduce:
        return funnel_.reduce(call);
      case ReduceScatter:
        return funnel_.reduce_scatter(call);
      default:
        agree(call.signature);
        return go_direct(call);
    }
  }

 private:
  void agree(const Signature& call) {
    levels_.inside({Barrier, call});
    levels_.between({Barrier, call});
    levels_.inside({Barrier, call});
  }

  /// In Gather, Scatter and AllToAll a part has one receiver, so a leader could save nothing.
  void go_direct(const Collective& call) {
    const int me = layout_.rank();
    const auto run_among = [&](Backend& backend, int count, int root, auto rank_at) {
      sends_.assign(count, {});
      receives_.assign(count, {});
      for (int index = 0; index < count; ++index) {
        const std::optional<int> peer = rank_at(index);
        if (!peer) continue;
        if (call.passes(me, *peer)) sends_[call.deals() ? index : 0] = call.to(*peer);
        if (call.passes(*peer, me)) receives_[call.one_sender() ? 0 : index] = call.from(*peer);
      }
      backend.run({call.kind, call.signature, root, call.bytes, nullptr, nullptr, sends_.data(),
                   receives_.data()});
    };
    const std::vector<int>& here = layout_.neighbours();
    if (call.kind == AllToAll || layout_.is_here(call.root)) {
      run_among(*inside_, static_cast<int>(here.size()), layout_.index_of(call.root),
                [&](int index) { return here[index]; });
    }
    run_among(*direct_, layout_.size(), call.root,
              [&](int rank) { return layout_.is_here(rank) ? std::nullopt : std::optional(rank); });
  }

  Mail& mail_for(int peer) const { return (layout_.is_here(peer) ? inside_ : direct_)->mail(); }
  int address(int peer) const { return layout_.is_here(peer) ? layout_.index_of(peer) : peer; }

  std::size_t fragment_bytes(int peer, std::size_t message) const override {
    return mail_for(peer).fragment_bytes(address(peer), message);
  }
  bool try_send(int peer, const Record& record) override {
    return mail_for(peer).try_send(address(peer), record);
  }
  std::optional<Record> peek(int peer) override { return mail_for(peer).peek(address(peer)); }
  void pop(int peer) override { mail_for(peer).pop(address(peer)); }
  Bell& bell() override { return inside_->mail().bell(); }
  void rest() override { direct_->mail().rest(); }

  Monitor& monitor_;
  Layout layout_;
  Subset host_;
  Subset leaders_;
  std::unique_ptr<Backend> inside_;
  std::unique_ptr<Backend> direct_;   ///< Among all ranks.
  std::unique_ptr<Backend> between_;  ///< Among the leaders. Null on other ranks.
  Levels levels_;
  Funnel funnel_;
  std::vector<ConstBytes> sends_;
  std::vector<Bytes> receives_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Setup& setup, std::span<const int> hosts,
                                      const Makers& makers) {
  return std::make_unique<Hierarchy>(setup, hosts, makers);
}

}  // namespace rankwise::backends::hierarchical
