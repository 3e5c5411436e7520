#include "backends/shm/direct_collectives.h"

namespace rankwise::backends::shm {

bool DirectCollectives::try_run(const Collective& call) {
  if (!find_arrays(call)) return false;
  try {
    if (call.kind == OpKind::ReduceScatter) {
      reduce_scatter(call);
    } else {
      call.reduces() ? reduce(call) : copy(call);
    }
    steps_.step(call.signature);
  } catch (...) {
    revocation_.revoke(steps_.rank());
    throw;
  }
  // That rank has failed, so this wait ends with the group's error.
  if (const int lender = revocation_.check(); lender >= 0) {
    steps_.poll_for(lender, call.signature, [] { return false; });
  }
  return true;
}

bool DirectCollectives::find_arrays(const Collective& call) {
  const int me = steps_.rank();
  const int ranks = steps_.size();
  const int parts = call.has_part_per_receiver() ? ranks : 1;
  const Slots slots = steps_.claim(sizeof(Places) + parts * sizeof(SharedAddress));
  const auto places = [&](int rank) { return reinterpret_cast<Places*>(slots.of(rank)); };
  const auto addresses = [&](int rank) {
    return reinterpret_cast<SharedAddress*>(places(rank) + 1);
  };

  Places mine{true, call.kind == OpKind::AllReduce && call.output == call.input};
  for (int part = 0; part < parts; ++part) {
    const bool is_read = call.is_sender(me) && !(call.kind == OpKind::Gather && me == call.root);
    const ConstBytes bytes = is_read ? call.to(part) : ConstBytes{};
    const SharedAddress address = bytes.empty() ? 0 : arrays_.address_of(bytes);
    addresses(me)[part] = address;
    mine.inputs_are_shared &= address != 0 || bytes.empty();
  }
  *places(me) = mine;
  steps_.step(call.signature);

  all_in_place_ = true;
  for (int rank = 0; rank < ranks; ++rank) {
    if (!places(rank)->inputs_are_shared) return false;
    all_in_place_ &= places(rank)->is_in_place;
  }
  inputs_.clear();
  for (int rank = 0; rank < ranks; ++rank) {
    inputs_.push_back(arrays_.resolve(addresses(rank)[parts > 1 ? me : 0]).get());
  }
  if (call.is_sender(me)) inputs_[me] = call.to(me).data();
  return true;
}

/// Each rank begins with a different sender.
void DirectCollectives::copy(const Collective& call) {
  const int me = steps_.rank();
  const int ranks = steps_.size();
  const kernels::WriteMode mode = call.write_mode(ranks);
  for (int distance = 0; distance < ranks; ++distance) {
    const int sender = (me + distance) % ranks;
    const Bytes to = call.passes(sender, me) ? call.from(sender) : Bytes{};
    if (to.data() != inputs_[sender]) kernels::copy(to.data(), inputs_[sender], to.size(), mode);
  }
}

void DirectCollectives::combine(const Collective& call, std::size_t at, Bytes out, std::byte* copy,
                                kernels::WriteMode copy_mode) {
  const std::span sources = steps_.scratch();
  for (int rank = 0; rank < steps_.size(); ++rank) sources[rank] = inputs_[rank] + at;
  call.arithmetic.apply(sources, out, copy, copy_mode);
}

void DirectCollectives::reduce_scatter(const Collective& call) {
  combine(call, 0, {call.output, call.to(steps_.rank()).size()});
}

/// Each rank reduces a slice of each chunk, and the others fetch the result while it is still in a
/// cache: from that rank's array if the call is in place, and otherwise from its slot. Reading a
/// separate output would make it slow to write again, which can double the call's time.
void DirectCollectives::reduce(const Collective& call) {
  const int me = steps_.rank();
  const int ranks = steps_.size();
  const bool receives = call.is_receiver(me);
  const kernels::WriteMode mode = call.write_mode(ranks);
  constexpr std::size_t kMaxSliceBytes = StepBarrier::kBufferBytes / 2;
  for (std::size_t at = 0; at < call.bytes; at += kMaxSliceBytes * ranks) {
    const EvenSlices slices(std::min(kMaxSliceBytes * ranks, call.bytes - at), ranks);
    const std::size_t first = at + slices.start(me);
    const Slots slots = all_in_place_ ? Slots{} : steps_.claim(kMaxSliceBytes);
    if (!all_in_place_) {
      combine(call, first, {slots.of(me), slices.size(me)},
              receives ? call.output + first : nullptr, mode);
    } else {
      combine(call, first, {call.output + first, slices.size(me)});
    }
    steps_.step(call.signature);
    for (int distance = 1; receives && distance < ranks; ++distance) {
      const int owner = (me + distance) % ranks;
      const std::size_t start = at + slices.start(owner);
      kernels::copy(call.output + start, all_in_place_ ? inputs_[owner] + start : slots.of(owner),
                    slices.size(owner), mode);
    }
  }
}

}  // namespace rankwise::backends::shm
