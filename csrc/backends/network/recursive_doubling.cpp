#include "backends/network/recursive_doubling.h"

#include <bit>
#include <cstring>

#include "kernels/reduce.h"

namespace rankwise::backends::network {
namespace {

/// Up to this size, copying a payload costs less than the round trip that it saves.
constexpr std::size_t kMaxCargoBytes = std::size_t{256} << 10;

/// Up to this many ranks, sending slices to their owners takes no more rounds than folding does.
/// It also keeps the order of the sum.
constexpr int kMaxUnfoldedRanks = 8;

struct alignas(kernels::kCacheLine) Header {
  Signature signature;  ///< Merged from all that the sender has heard of.
  bool agreed;          ///< Whether those are compatible.
};

}  // namespace

Agreement::Agreement(Mesh& mesh, Monitor& monitor)
    : mesh_(mesh),
      monitor_(monitor),
      core_(static_cast<int>(std::bit_floor(static_cast<unsigned>(mesh.size())))),
      extra_(mesh.size() - core_),
      capacity_(std::max(kMaxCargoBytes, mesh.size() * sizeof(Signature))),
      table_(memory_.hold(sizeof(Header) + capacity_) + sizeof(Header)),
      sources_(mesh.size()) {
  const int me = mesh.rank();
  std::vector<int> peers;
  if (me < 2 * extra_) peers.push_back(twin_.emplace(Partner{me ^ 1}).rank);
  if (!twin_ || me % 2 == 1) {
    const int member = twin_ ? me / 2 : me - extra_;
    for (int span = 1; span < core_; span *= 2) {
      peers.push_back(rounds_.emplace_back(Partner{first_of((member ^ span) + 1) - 1}).rank);
    }
  }
  mesh.reach(peers);
  const auto open = [this](Partner& partner) {
    for (Inlet& inlet : partner.inlets) post(partner, inlet);
  };
  if (twin_) open(*twin_);
  std::ranges::for_each(rounds_, open);
}

void Agreement::post(const Partner& partner, Inlet& inlet) {
  const std::size_t bytes = sizeof(Header) + capacity_;
  inlet.request =
      mesh_.wire(partner.rank).receive(Mesh::Agreement, {inlet.room.hold(bytes), bytes});
}

std::optional<Agreement::Cargo> Agreement::cargo_of(const Collective& call) const {
  if (call.bytes > kMaxCargoBytes) return std::nullopt;
  const std::size_t ranks = mesh_.size();
  const std::size_t block = call.deals() ? call.bytes * ranks : call.bytes;
  if (block * (call.one_sender() ? 1 : ranks) <= kMaxCargoBytes) {
    return Cargo{block, call.one_sender() ? call.root : -1};
  }
  if (call.reduces() && block <= kMaxCargoBytes && ranks > kMaxUnfoldedRanks &&
      !call.arithmetic.loses_bits()) {
    return Cargo{block, -1, &call.arithmetic};
  }
  return std::nullopt;
}

Bytes Agreement::blocks(const Cargo& cargo, Run about) {
  if (cargo.folding != nullptr) return {table_, cargo.block};
  if (cargo.only_sender >= 0) {
    const bool known = about.first <= cargo.only_sender && cargo.only_sender < about.end;
    return {table_, known ? cargo.block : 0};
  }
  return {table_ + about.first * cargo.block, (about.end - about.first) * cargo.block};
}

void Agreement::tell(const Partner& partner, const Cargo& cargo, Run about) {
  const Header header{merged_, agreed_};
  const Bytes payload = agreed_ ? blocks(cargo, about) : Bytes{table_, table_};
  // The header borrows the bytes before the payload, which saves copying that.
  std::byte* start = payload.data() - sizeof header;
  std::array<std::byte, sizeof header> borrowed;
  std::memcpy(borrowed.data(), start, sizeof header);
  std::memcpy(start, &header, sizeof header);
  mesh_.send(partner.rank, Mesh::Agreement, {start, sizeof header + payload.size()});
  mesh_.wait_all();
  std::memcpy(start, borrowed.data(), sizeof header);
}

void Agreement::hear(Partner& partner, const Cargo& cargo, Run about) {
  Inlet& inlet = partner.inlets[std::exchange(partner.next, 1 - partner.next)];
  mesh_.await(partner.rank, *inlet.request);
  Header header{};
  std::memcpy(&header, inlet.room.data(), sizeof header);
  agreed_ &= header.agreed && merged_.merge(header.signature);

  const Bytes place = agreed_ ? blocks(cargo, about) : Bytes{};
  const std::byte* payload = inlet.room.data() + sizeof header;
  if (cargo.folding == nullptr || about.end - about.first == mesh_.size()) {
    kernels::copy(place.data(), payload, place.size());
  } else {
    // Both partners put the lower ranks first, so they get the same bits.
    std::array<const std::byte*, 2> sources = {place.data(), payload};
    if (partner.rank < mesh_.rank()) std::swap(sources[0], sources[1]);
    cargo.folding->partial().apply(sources, place);
  }
  post(partner, inlet);
}

bool Agreement::circulate(const Signature& call, const Cargo& cargo) {
  const int me = mesh_.rank();
  const Run everyone{0, mesh_.size()};
  merged_ = call;
  agreed_ = true;
  if (twin_ && me % 2 == 0) {
    tell(*twin_, cargo, {me, me + 1});
    hear(*twin_, cargo, everyone);
    return agreed_;
  }
  if (twin_) hear(*twin_, cargo, {me - 1, me});
  const int member = twin_ ? me / 2 : me - extra_;
  int span = 1;
  for (Partner& partner : rounds_) {
    const auto run_of = [&](int one) {
      return Run{first_of(one / span * span), first_of(one / span * span + span)};
    };
    tell(partner, cargo, run_of(member));
    hear(partner, cargo, run_of(member ^ span));
    span *= 2;
  }
  if (twin_) tell(*twin_, cargo, everyone);
  return agreed_;
}

void Agreement::load(const Collective& call, const Cargo& cargo) {
  const int me = mesh_.rank();
  if (!call.is_sender(me)) return;
  std::byte* block = blocks(cargo, {me, me + 1}).data();
  for (int rank = 0; rank < (call.deals() ? mesh_.size() : 1); ++rank) {
    const ConstBytes part = call.to(rank);
    std::byte* place = block + rank * call.bytes;
    kernels::copy(place, part.data(), part.size());
    std::fill(place + part.size(), place + call.bytes, std::byte{});
  }
}

void Agreement::unload(const Collective& call, const Cargo& cargo) {
  const int me = mesh_.rank();
  if (!call.is_receiver(me)) return;
  const auto part_from = [&](int rank) {
    return blocks(cargo, {rank, rank + 1}).data() + (call.deals() ? me * call.bytes : 0);
  };
  if (call.reduces()) {
    const int count = cargo.folding != nullptr ? 1 : mesh_.size();
    for (int rank = 0; rank < count; ++rank) sources_[rank] = part_from(rank);
    return call.arithmetic.apply(std::span(sources_).first(count),
                                 {call.output, call.to(me).size()});
  }
  for (int rank = 0; rank < mesh_.size(); ++rank) {
    if (!call.is_sender(rank)) continue;
    const Bytes to = call.from(rank);
    if (rank == me && to.data() == call.to(me).data()) continue;
    kernels::copy(to.data(), part_from(rank), to.size());
  }
}

bool Agreement::run(const Collective& call) {
  const std::optional<Cargo> cargo = cargo_of(call);
  const bool carries = cargo && call.bytes > 0;
  if (carries) load(call, *cargo);
  if (!circulate(call.signature, cargo.value_or(Cargo{}))) report(call.signature);
  if (carries) unload(call, *cargo);
  return cargo.has_value();
}

/// All ranks know that they differ, so they can agree to exchange their signatures.
void Agreement::report(const Signature& call) {
  const Cargo cargo{sizeof call};
  std::memcpy(table_ + mesh_.rank() * sizeof call, &call, sizeof call);
  circulate({}, cargo);
  std::vector<Signature> calls(mesh_.size());
  std::memcpy(calls.data(), table_, calls.size() * sizeof call);
  monitor_.compare(calls);
  __builtin_unreachable();
}

}  // namespace rankwise::backends::network
