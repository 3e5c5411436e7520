#include "backends/network/recursive_doubling.h"

#include <bit>
#include <cstring>

#include "kernels/reduce.h"

namespace rankwise::backends::network {
namespace {

/// Up to this size, copying a payload costs less than the round trip that it saves.
constexpr std::size_t kMaxInlineBytes = std::size_t{256} << 10;

/// Up to this many ranks, sending slices to their owners takes no more rounds than reducing on the
/// way does. It also keeps the order of the sum.
constexpr int kMaxRanksWithoutReduction = 8;

struct alignas(kernels::kCacheLine) Header {
  Signature signature;  ///< It is merged from all the signatures that the sender has seen.
  bool agreed;          ///< Whether those are compatible.
};

}  // namespace

RecursiveDoubling::RecursiveDoubling(PeerTable& peer_table, Monitor& monitor)
    : peer_table_(peer_table),
      monitor_(monitor),
      impl_(static_cast<int>(std::bit_floor(static_cast<unsigned>(peer_table.size())))),
      extra_(peer_table.size() - impl_),
      capacity_(std::max(kMaxInlineBytes, peer_table.size() * sizeof(Signature))),
      table_(memory_.reserve(sizeof(Header) + capacity_) + sizeof(Header)),
      sources_(peer_table.size()) {
  const int me = peer_table.rank();
  std::vector<int> peers;
  if (me < 2 * extra_) peers.push_back(neighbour_.emplace(Partner{me ^ 1}).rank);
  if (!neighbour_ || me % 2 == 1) {
    const int member = neighbour_ ? me / 2 : me - extra_;
    for (int span = 1; span < impl_; span *= 2) {
      peers.push_back(rounds_.emplace_back(Partner{first_of((member ^ span) + 1) - 1}).rank);
    }
  }
  peer_table.connect(peers);
  const auto open = [this](Partner& partner) {
    for (PostedReceive& receive : partner.receives) post(partner, receive);
  };
  if (neighbour_) open(*neighbour_);
  std::ranges::for_each(rounds_, open);
}

void RecursiveDoubling::post(const Partner& partner, PostedReceive& receive) {
  const std::size_t bytes = sizeof(Header) + capacity_;
  receive.request = peer_table_.connection(partner.rank)
                        .receive(PeerTable::FirstStep, {receive.room.reserve(bytes), bytes});
}

std::optional<RecursiveDoubling::InlinePayload> RecursiveDoubling::inline_payload_of(
    const Collective& call) const {
  if (call.bytes > kMaxInlineBytes) return std::nullopt;
  const std::size_t ranks = peer_table_.size();
  // A sender's part for itself does not travel.
  const std::size_t block = call.has_part_per_receiver() ? call.bytes * (ranks - 1) : call.bytes;
  if (block * (call.one_sender() ? 1 : ranks) <= kMaxInlineBytes) {
    return InlinePayload{block, call.one_sender() ? call.root : -1};
  }
  const std::size_t whole = call.input_bytes(peer_table_.size());
  if (call.reduces() && whole <= kMaxInlineBytes && ranks > kMaxRanksWithoutReduction &&
      !call.arithmetic.loses_bits()) {
    return InlinePayload{whole, -1, &call.arithmetic};
  }
  return std::nullopt;
}

Bytes RecursiveDoubling::blocks(const InlinePayload& inlined, Run about) {
  if (inlined.reduction != nullptr) return {table_, inlined.block};
  if (inlined.only_sender >= 0) {
    const bool known = about.first <= inlined.only_sender && inlined.only_sender < about.end;
    return {table_, known ? inlined.block : 0};
  }
  return {table_ + about.first * inlined.block, (about.end - about.first) * inlined.block};
}

void RecursiveDoubling::send_to(const Partner& partner, const InlinePayload& inlined, Run about) {
  const Header header{merged_, agreed_};
  const Bytes payload = agreed_ ? blocks(inlined, about) : Bytes{table_, table_};
  // The header temporarily overwrites the bytes before the payload, so the payload needs no copy.
  std::byte* start = payload.data() - sizeof header;
  std::array<std::byte, sizeof header> borrowed;
  std::memcpy(borrowed.data(), start, sizeof header);
  std::memcpy(start, &header, sizeof header);
  peer_table_.send(partner.rank, PeerTable::FirstStep, {start, sizeof header + payload.size()});
  peer_table_.wait_all();
  std::memcpy(start, borrowed.data(), sizeof header);
}

void RecursiveDoubling::receive_from(Partner& partner, const InlinePayload& inlined, Run about) {
  PostedReceive& receive = partner.receives[std::exchange(partner.next, 1 - partner.next)];
  peer_table_.await(partner.rank, *receive.request);
  Header header{};
  std::memcpy(&header, receive.room.data(), sizeof header);
  agreed_ &= header.agreed && merged_.merge(header.signature);

  const Bytes place = agreed_ ? blocks(inlined, about) : Bytes{};
  const std::byte* payload = receive.room.data() + sizeof header;
  if (inlined.reduction == nullptr || about.end - about.first == peer_table_.size()) {
    kernels::copy(place.data(), payload, place.size());
  } else {
    // Both partners put the lower ranks first, so they get the same bits.
    std::array<const std::byte*, 2> sources = {place.data(), payload};
    if (partner.rank < peer_table_.rank()) std::swap(sources[0], sources[1]);
    inlined.reduction->partial().apply(sources, place);
  }
  post(partner, receive);
}

bool RecursiveDoubling::exchange_all(const Signature& call, const InlinePayload& inlined) {
  const int me = peer_table_.rank();
  const Run everyone{0, peer_table_.size()};
  merged_ = call;
  agreed_ = true;
  if (neighbour_ && me % 2 == 0) {
    send_to(*neighbour_, inlined, {me, me + 1});
    receive_from(*neighbour_, inlined, everyone);
    return agreed_;
  }
  if (neighbour_) receive_from(*neighbour_, inlined, {me - 1, me});
  const int member = neighbour_ ? me / 2 : me - extra_;
  int span = 1;
  for (Partner& partner : rounds_) {
    const auto run_of = [&](int one) {
      return Run{first_of(one / span * span), first_of(one / span * span + span)};
    };
    send_to(partner, inlined, run_of(member));
    receive_from(partner, inlined, run_of(member ^ span));
    span *= 2;
  }
  if (neighbour_) send_to(*neighbour_, inlined, everyone);
  return agreed_;
}

void RecursiveDoubling::load(const Collective& call, const InlinePayload& inlined) {
  const int me = peer_table_.rank();
  if (!call.is_sender(me)) return;
  std::byte* place = blocks(inlined, {me, me + 1}).data();
  for (int rank = 0; rank < (call.has_part_per_receiver() ? peer_table_.size() : 1); ++rank) {
    if (rank == me && call.has_part_per_receiver() && inlined.reduction == nullptr) continue;
    const ConstBytes part = call.to(rank);
    if (!part.empty()) std::memcpy(place, part.data(), part.size());
    std::fill(place + part.size(), place + call.bytes, std::byte{});
    place += call.bytes;
  }
}

void RecursiveDoubling::unload(const Collective& call, const InlinePayload& inlined) {
  const int me = peer_table_.rank();
  if (!call.is_receiver(me)) return;
  const bool is_reduced = inlined.reduction != nullptr;
  const auto part_from = [&](int rank) -> const std::byte* {
    if (rank == me && !is_reduced) return call.to(me).data();
    const int index = !call.has_part_per_receiver() ? 0 : is_reduced || me < rank ? me : me - 1;
    return blocks(inlined, {rank, rank + 1}).data() + index * call.bytes;
  };
  if (call.reduces()) {
    const int count = is_reduced ? 1 : peer_table_.size();
    for (int rank = 0; rank < count; ++rank) sources_[rank] = part_from(rank);
    return call.arithmetic.apply(std::span(sources_).first(count),
                                 {call.output, call.to(me).size()});
  }
  for (int rank = 0; rank < peer_table_.size(); ++rank) {
    if (!call.is_sender(rank)) continue;
    const Bytes to = call.from(rank);
    if (rank == me && to.data() == call.to(me).data()) continue;
    kernels::copy(to.data(), part_from(rank), to.size());
  }
}

bool RecursiveDoubling::run(const Collective& call) {
  const std::optional<InlinePayload> inlined = inline_payload_of(call);
  const bool carries = inlined && call.bytes > 0;
  if (carries) load(call, *inlined);
  if (!exchange_all(call.signature, inlined.value_or(InlinePayload{}))) report(call.signature);
  if (carries) unload(call, *inlined);
  return inlined.has_value();
}

/// All ranks know that they differ, so they can agree to exchange their signatures.
void RecursiveDoubling::report(const Signature& call) {
  const InlinePayload inlined{sizeof call};
  std::memcpy(table_ + peer_table_.rank() * sizeof call, &call, sizeof call);
  exchange_all({}, inlined);
  std::vector<Signature> calls(peer_table_.size());
  std::memcpy(calls.data(), table_, calls.size() * sizeof call);
  monitor_.compare(calls);
  __builtin_unreachable();
}

}  // namespace rankwise::backends::network
