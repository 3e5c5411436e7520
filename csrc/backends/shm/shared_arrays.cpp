#include "backends/shm/shared_arrays.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include <random>

#include "backends/shm/fd_passing.h"
#include "backends/shm/shared_file.h"
#include "base/limits.h"

namespace rankwise::backends::shm {
namespace {

/// What a rank tells the others before an allocation.
struct PartRequest {
  using Token = std::array<std::uint32_t, 4>;

  std::uint64_t bytes;
  Token socket_name;
  Token proof;
};

PartRequest::Token random_token() {
  std::random_device random;
  return {random(), random(), random(), random()};
}

std::string to_text(const PartRequest::Token& token) {
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", token[0], token[1], token[2], token[3]);
}

std::vector<PartRequest> exchange_requests(StepBarrier& steps, const Signature& call,
                                           const PartRequest& mine) {
  const Slots slots = steps.claim(sizeof mine);
  std::memcpy(slots.of(steps.rank()), &mine, sizeof mine);
  steps.step(call);
  std::vector<PartRequest> all(steps.size());
  for (int rank = 0; rank < steps.size(); ++rank)
    std::memcpy(&all[rank], slots.of(rank), sizeof mine);
  return all;
}

Fd make_and_send(StepBarrier& steps, const Signature& call, std::size_t bytes,
                 std::span<const PartRequest> requests) {
  Fd file = create_shared_file("rankwise-array", bytes);
  for (int rank = 1; rank < steps.size(); ++rank) {
    steps.poll_for(rank, call, [&] {
      return try_send_fd(file, to_text(requests[rank].socket_name), to_text(requests[rank].proof));
    });
  }
  return file;
}

/// The file's first page counts the ranks that have freed their parts.
std::atomic<int>& freed_parts(std::byte* mapping) {
  return *reinterpret_cast<std::atomic<int>*>(mapping);
}

void make_writable(std::byte* start, std::size_t bytes) {
  if (mprotect(start, bytes, PROT_READ | PROT_WRITE) != 0) throw_errno("map a shared array");
}

}  // namespace

std::shared_ptr<std::byte> SharedArrays::allocate(StepBarrier& steps, const Signature& call,
                                                  std::size_t bytes) {
  const int me = steps.rank();
  const PartRequest mine{whole_pages(std::max<std::size_t>(bytes, 1)), random_token(),
                         random_token()};
  const FdReceiver receiver(to_text(mine.socket_name), to_text(mine.proof));
  const std::vector<PartRequest> requests = exchange_requests(steps, call, mine);

  std::size_t total = whole_pages(1);
  std::size_t offset = 0;
  for (int rank = 0; rank < steps.size(); ++rank) {
    if (rank == me) offset = total;
    total += requests[rank].bytes;
  }
  // Reserving more would not fail, but have the kernel kill a process.
  if (const std::size_t available = available_memory(); me == 0 && total > available) {
    throw Error(
        fmt::format("the ranks of its host asked for {} bytes together, and the host has {} "
                    "available",
                    total, available));
  }

  Fd file = me == 0 ? make_and_send(steps, call, total, requests) : Fd();
  if (me != 0) {
    steps.poll_for(0, call, [&] { return bool(file = receiver.receive(kWaitSlice)); });
  }
  const std::shared_ptr<std::byte> mapping = map_shared_file(file, total, PROT_READ);
  const Bytes own{mapping.get() + offset, mine.bytes};
  reserve(file, 0, whole_pages(1));
  reserve(file, offset, own.size());
  make_writable(mapping.get(), whole_pages(1));
  make_writable(own.data(), own.size());
  add({mapping, std::exchange(next_, next_ + total), own}, steps.size());

  const auto free = [mapping, own, fork_guard = ForkGuard()](std::byte*) {
    if (fork_guard.forked()) return;
    // The peers' mappings would keep the pages. They must stay if a child may still read them.
    if (!fork_guard.has_children()) madvise(own.data(), own.size(), MADV_REMOVE);
    ++freed_parts(mapping.get());
  };
  std::shared_ptr<std::byte> array(own.data(), free);
  steps.step(call);  // No rank may be told an address before it has the mapping.
  return array;
}

/// It also unmaps the files that no rank uses any longer.
void SharedArrays::add(const Allocation& made, int ranks) {
  const std::lock_guard lock(mutex_);
  std::erase_if(by_end_, [&](const auto& entry) {
    const Allocation& old = entry.second;
    return freed_parts(old.mapping.get()) == ranks && by_own_part_.erase(old.own.data()) > 0;
  });
  by_own_part_[made.own.data()] = &(by_end_[next_] = made);
  in_use_ = true;
}

SharedAddress SharedArrays::address_of(ConstBytes bytes) const {
  const std::lock_guard lock(mutex_);
  const auto after = by_own_part_.upper_bound(bytes.data());
  if (after == by_own_part_.begin()) return 0;
  const Allocation& found = *std::prev(after)->second;
  if (std::greater()(bytes.data() + bytes.size(), found.own.data() + found.own.size())) return 0;
  return found.start + (bytes.data() - found.mapping.get());
}

std::shared_ptr<const std::byte> SharedArrays::resolve(SharedAddress address) const {
  const std::lock_guard lock(mutex_);
  const auto found = by_end_.upper_bound(address);
  if (found == by_end_.end() || address < found->second.start) return nullptr;
  const Allocation& holder = found->second;
  return {holder.mapping, holder.mapping.get() + (address - holder.start)};
}

}  // namespace rankwise::backends::shm
