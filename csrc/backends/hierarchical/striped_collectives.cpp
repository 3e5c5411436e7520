// A round has three phases. Hosts send their contributions to the owners, the owners send the
// results to their relays, and the relays pass them around inside their hosts. Three rounds are
// under way at once, so the steps inside a host run while the network carries other slices.
#include "backends/hierarchical/striped_collectives.h"

#include "backends/hierarchical/stripes.h"

namespace rankwise::backends::hierarchical {
namespace {

using enum OpKind;
using network::PeerTable;

class StripedCall {
 public:
  StripedCall(const Collective& call, Stages& stages, PeerTable& peer_table, Scratch& scratch)
      : call_(call),
        stages_(stages),
        layout_(stages.layout()),
        peer_table_(peer_table),
        stripes_(call, layout_),
        me_(layout_.rank()),
        index_(layout_.index_of(me_)),
        root_host_(layout_.host_of(call.root)),
        widens_(call.reduces() && call.arithmetic.loses_bits() && layout_.size() > layout_.hosts()),
        room_(stripes_.slice_bytes() * (widens_ ? 2 : 1)),
        rooms_(2 * stripes_.waves().size() + layout_.hosts()),
        sends_(layout_.local_ranks().size()),
        receives_(sends_.size()) {
    // After the rooms of two rounds come those for slices that are widened just before their use.
    const std::size_t widened = widens_ ? std::max<std::size_t>(sends_.size(), layout_.hosts()) : 0;
    if (call.reduces()) scratch_ = scratch.reserve((2 * rooms_ + widened) * room_);
  }

  void run() {
    connect();
    const std::size_t rounds = stripes_.rounds();
    std::uint64_t contributed = 0;
    std::uint64_t distributed = 0;
    for (std::size_t round = 0; round < rounds + 2; ++round) {
      if (round < rounds && call_.reduces()) contribute_partial_results(round);
      if (round < rounds && call_.kind == Broadcast) contribute_from_root(round);
      peer_table_.wait_until(std::exchange(contributed, peer_table_.mark()));
      if (round >= 1 && round <= rounds) {
        if (call_.reduces()) reduce(round - 1);
        if (call_.kind != ReduceScatter) distribute(round - 1);
      }
      peer_table_.wait_until(std::exchange(distributed, peer_table_.mark()));
      if (round >= 2 && wants_results(layout_.host())) share_inside_host(round - 2);
    }
  }

 private:
  /// Calls `body(wave, owner)` for the other hosts' owners whose relay this rank is.
  template <class Body>
  void for_relayed(Body body) const {
    for (std::size_t wave = 0; wave < stripes_.waves().size(); ++wave) {
      const int owner = stripes_.waves()[wave][index_];
      if (owner >= 0 && owner != me_) body(wave, owner);
    }
  }

  /// Calls `body(host, relay)` for this rank's relays.
  template <class Body>
  void for_relays(Body body) const {
    for (int distance = 1; stripes_.is_owner(me_) && distance < layout_.hosts(); ++distance) {
      const int host = (layout_.host() + distance) % layout_.hosts();
      body(host, stripes_.relay(me_, host));
    }
  }

  void connect() {
    std::vector<int> peers;
    for_relayed([&](std::size_t, int owner) { peers.push_back(owner); });
    for_relays([&](int, int relay) { peers.push_back(relay); });
    std::ranges::sort(peers);
    peers.erase(std::unique(peers.begin(), peers.end()), peers.end());
    peer_table_.connect(std::move(peers));
  }

  bool wants_results(int host) const {
    if (call_.kind == Broadcast) return host != root_host_;
    return call_.kind == Reduce ? host == root_host_ : call_.kind != ReduceScatter;
  }

  ConstBytes input(int owner, std::size_t round) const {
    return owner < 0 ? ConstBytes{} : stripes_.slice(call_.to(owner), owner, round);
  }

  Bytes output(int owner, std::size_t round) const {
    if (owner < 0 || !call_.is_receiver(me_)) return {};
    return stripes_.slice(call_.reduces() ? Bytes{call_.output, call_.bytes} : call_.from(owner),
                          owner, round);
  }

  // A round has a room for each wave's partial result, one for each wave's final result on a rank
  // that has no output, and one for each host's contribution to this rank's slice.
  std::byte* room(std::size_t number, std::size_t round) const {
    return scratch_ + (round % 2 * rooms_ + number) * room_;
  }

  /// A host's partial result of 16-bit floats is float32, so that the result is rounded only once.
  /// A host with one rank has nothing to round, and sends its input as it is.
  bool is_wide(int host) const { return widens_ && layout_.members(host).size() > 1; }

  ConstBytes partial_result(std::size_t wave, std::size_t round) const {
    const ConstBytes own = input(stripes_.waves()[wave][index_], round);
    if (sends_.size() == 1) return own;
    return {room(wave, round), own.size() * (widens_ ? 2 : 1)};
  }

  Bytes result(std::size_t wave, std::size_t round) const {
    const int owner = stripes_.waves()[wave][index_];
    if (call_.is_receiver(me_)) return output(owner, round);
    return {room(stripes_.waves().size() + wave, round), input(owner, round).size()};
  }

  Bytes contribution(int host, std::size_t round) const {
    return {room(2 * stripes_.waves().size() + host, round),
            input(me_, round).size() * (is_wide(host) ? 2 : 1)};
  }

  /// What this rank has of a wave's results, to pass on.
  ConstBytes outgoing(std::size_t wave, std::size_t round) const {
    const bool is_own = call_.kind == AllGather && stripes_.waves()[wave][index_] == me_;
    return is_own ? input(me_, round) : result(wave, round);
  }

  std::size_t own_wave() const { return stripes_.waves().size() - 1; }

  Bytes widen(ConstBytes slice, std::size_t number) const {
    std::byte* const wide = scratch_ + (2 * rooms_ + number) * room_;
    kernels::widen(call_.arithmetic.dtype, slice.data(), wide, slice.size() / 2);
    return {wide, 2 * slice.size()};
  }

  Arithmetic arithmetic() const { return widens_ ? call_.arithmetic.widened() : call_.arithmetic; }

  void contribute_partial_results(std::size_t round) {
    for_relays([&](int host, int relay) {
      peer_table_.receive(relay, PeerTable::Parts, contribution(host, round));
    });
    for (std::size_t wave = 0; wave < stripes_.waves().size(); ++wave) {
      const Stripes::Wave& owners = stripes_.waves()[wave];
      if (owners.size() > 1) {
        for (std::size_t i = 0; i < owners.size(); ++i) {
          sends_[i] = widens_ ? widen(input(owners[i], round), i) : input(owners[i], round);
        }
        stages_.intra_host({ReduceScatter, call_.signature, 0, room_, nullptr, room(wave, round),
                            sends_.data(), nullptr, arithmetic().partial()});
      }
      if (owners[index_] < 0 || owners[index_] == me_) continue;
      peer_table_.send(owners[index_], PeerTable::Parts, partial_result(wave, round));
    }
  }

  void contribute_from_root(std::size_t round) {
    if (layout_.host() != root_host_) {
      const int relay = stripes_.relay(me_, root_host_);
      return peer_table_.receive(relay, PeerTable::Parts, output(me_, round));
    }
    const bool is_root = me_ == call_.root;
    const ConstBytes source = is_root ? stripes_.chunk(call_.to(0), round) : ConstBytes{};
    const Bytes target = stripes_.chunk(call_.from(call_.root), round);
    stages_.intra_host({Broadcast, call_.signature, layout_.index_of(call_.root), target.size(),
                        source.data(), target.data()});
    for_relayed([&](std::size_t, int owner) {
      peer_table_.send(owner, PeerTable::Parts, output(owner, round));
    });
  }

  /// Combines the hosts' contributions to this rank's slice, in the order of the hosts.
  void reduce(std::size_t round) {
    if (input(me_, round).empty()) return;
    std::vector<const std::byte*> sources;
    for (int host = 0; host < layout_.hosts(); ++host) {
      const ConstBytes part =
          host == layout_.host() ? partial_result(own_wave(), round) : contribution(host, round);
      sources.push_back(widens_ && !is_wide(host) ? widen(part, host).data() : part.data());
    }
    const Bytes to = result(own_wave(), round);
    if (!widens_) return arithmetic().apply(sources, to);
    std::byte* const wide = room(own_wave(), round);
    arithmetic().apply(sources, {wide, 2 * to.size()});
    kernels::narrow(call_.arithmetic.dtype, wide, to.data(), to.size() / 2);
  }

  void distribute(std::size_t round) {
    if (wants_results(layout_.host())) {
      for_relayed([&](std::size_t wave, int owner) {
        peer_table_.receive(owner, PeerTable::Results, result(wave, round));
      });
    }
    for_relays([&](int host, int relay) {
      if (!wants_results(host)) return;
      peer_table_.send(relay, PeerTable::Results, outgoing(own_wave(), round));
    });
  }

  void share_inside_host(std::size_t round) {
    for (std::size_t wave = 0; wave < stripes_.waves().size(); ++wave) {
      const Stripes::Wave& owners = stripes_.waves()[wave];
      for (std::size_t i = 0; i < owners.size(); ++i) receives_[i] = output(owners[i], round);
      const ConstBytes mine = outgoing(wave, round);
      stages_.intra_host({call_.one_receiver() ? Gather : AllGather, call_.signature,
                          layout_.index_of(call_.root), stripes_.slice_bytes(), nullptr, nullptr,
                          &mine, receives_.data()});
    }
  }

  const Collective& call_;
  Stages& stages_;
  const HostLayout& layout_;
  PeerTable& peer_table_;
  const Stripes stripes_;
  int me_;
  int index_;
  int root_host_;
  bool widens_;
  std::size_t room_;   ///< The bytes of scratch memory for one slice.
  std::size_t rooms_;  ///< How many of them a round has.
  std::byte* scratch_ = nullptr;
  std::vector<ConstBytes> sends_;
  std::vector<Bytes> receives_;
};

}  // namespace

void run_striped(const Collective& call, Stages& stages, PeerTable& peer_table, Scratch& scratch) {
  StripedCall(call, stages, peer_table, scratch).run();
}

}  // namespace rankwise::backends::hierarchical
