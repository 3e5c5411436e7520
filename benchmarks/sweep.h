#pragma once

// The measuring loop, the same for every library. A `Library` has:
//
//   rank(), size(), local_rank(), description()
//   max(double), sum(std::uint64_t)   over all ranks, for the bookkeeping
//   select(cell)                      fixes the type and operator of the calls that follow
//   one method for each call below    whose `count` is that of one rank's part
//
// One that is OnGpu also has copies of the buffers, and a stream.

#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "data.h"
#include "hop.h"
#include "options.h"
#include "plan.h"
#include "report.h"

namespace bench {

template <class Library>
concept OnGpu = requires(Library library, const Cell& cell, Buffers& buffers) {
  library.input();
  library.output();
  library.upload(cell, buffers);
  library.download(cell, buffers);
  library.synchronize();
};

/// Moves the calling thread to the usable core of that number, counting round if there are fewer.
inline void pin_to_core(int number) {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) {
    number %= CPU_COUNT(&cores);
    int core = 0;
    while (!CPU_ISSET(core, &cores) || number-- > 0) ++core;
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    if (sched_setaffinity(0, sizeof cores, &cores) == 0) return;
  }
  throw std::system_error(errno, std::generic_category(), "cannot pin to a core");
}

/// Whether the cores are as far apart as --hop asks. Its methods are collective.
template <class Library>
class Placement {
 public:
  Placement(Library& library, const Options& options) : library_(library), range_(options.hop) {
    if (!range_) return;
    if (library.rank() == 0) probe_.emplace();
    const std::uint64_t address = library.sum(probe_ ? probe_->address() : 0);
    if (library.rank() == 1) probe_.emplace(address);
  }

  bool holds() {
    if (!range_) return true;
    last_ = library_.max(probe_ ? probe_->nanoseconds() : 0.0);
    return last_ >= range_->first && last_ <= range_->second;
  }

  /// Returns whether it had to wait. Idle virtual cores are placed anew when they wake.
  bool await() {
    for (int naps = 0; naps < 6000; ++naps) {
      if (holds()) return naps > 0;
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
    throw std::runtime_error(
        "in two minutes the cores were never as far apart as --hop asks; now " +
        std::to_string(std::lround(last_)) + " ns");
  }

 private:
  Library& library_;
  std::optional<std::pair<int, int>> range_;
  std::optional<HopProbe> probe_;
  double last_ = 0;
};

/// Measures and checks `call(root)`.
template <class Library, class Call>
Result measure_call(Library& library, const Options& options, const Cell& cell, Buffers& buffers,
                    Placement<Library>& placement, Call call) {
  // The direction of a ping-pong alternates like the root among two ranks.
  const bool is_ping_pong = cell.collective.kind == Kind::PingPong;
  const int first_root = is_ping_pong ? 0 : cell.root.value_or(0);
  const int last_root = is_ping_pong ? 1 : cell.root.value_or(cell.ranks - 1);
  const auto repeat = [&](int calls) {
    for (int i = 0, root = first_root; i < calls; ++i) {
      call(root);
      root = root == last_root ? first_root : root + 1;
    }
    if constexpr (OnGpu<Library>) library.synchronize();
  };
  const auto prepare = [&](int root) {
    buffers.prepare(cell, library.rank(), root);
    if constexpr (OnGpu<Library>) library.upload(cell, buffers);
  };

  prepare(first_root);
  std::vector<double> times;
  for (bool warm = false; std::ssize(times) < options.batches; warm = true) {
    if (placement.await() || !warm) repeat(cell.warmup);
    library.barrier();
    const auto start = std::chrono::steady_clock::now();
    repeat(cell.iterations);
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    const double slowest = library.max(elapsed.count());
    if (placement.holds()) times.push_back(slowest / cell.iterations);
  }
  std::ranges::sort(times);
  const double median = (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
  if (!options.check) return {median, std::nullopt};

  const auto check = [&](int root) {
    prepare(root);
    call(root);
    if constexpr (OnGpu<Library>) library.download(cell, buffers);
    return buffers.count_wrong(cell, library.rank(), root);
  };
  std::uint64_t wrong = check(first_root);
  if ((cell.collective.rooted || is_ping_pong) && last_root != first_root) {
    wrong += check(last_root);
  }
  return {median, library.sum(wrong)};
}

template <class Library>
Result measure(Library& library, const Options& options, const Cell& cell, Buffers& buffers,
               Placement<Library>& placement) {
  library.select(cell);
  const void* in = buffers.input();
  void* out = buffers.output();
  if constexpr (OnGpu<Library>) {
    in = library.input();
    out = library.output();
  }
  const std::size_t count = cell.count;
  const int rank = library.rank();
  const int next = (rank + 1) % cell.ranks;
  const int previous = (rank + cell.ranks - 1) % cell.ranks;
  const auto with = [&](auto call) {
    return measure_call(library, options, cell, buffers, placement, call);
  };

  switch (cell.collective.kind) {
    case Kind::AllReduce:
      if (cell.in_place) return with([&](int) { library.all_reduce(out, count); });
      return with([&](int) { library.all_reduce(in, out, count); });
    case Kind::Broadcast:
      return with([&](int root) { library.broadcast(out, count, root); });
    case Kind::AllGather:
      return with([&](int) { library.all_gather(in, out, count); });
    case Kind::Reduce:
      return with([&](int root) { library.reduce(in, out, count, root); });
    case Kind::ReduceScatter:
      return with([&](int) { library.reduce_scatter(in, out, count); });
    case Kind::AllToAll:
      return with([&](int) { library.all_to_all(in, out, count); });
    case Kind::Gather:
      return with([&](int root) { library.gather(in, out, count, root); });
    case Kind::Scatter:
      return with([&](int root) { library.scatter(in, out, count, root); });
    case Kind::SendRecv:
      return with([&](int) { library.send_recv(in, out, count, next, previous); });
    case Kind::PingPong:
      return with([&, partner = rank ^ 1](int senders) {
        if (partner >= cell.ranks) return;
        if (rank % 2 == senders) return library.send(in, count, partner);
        library.recv(out, count, partner);
      });
    case Kind::Barrier:
      break;
  }
  return with([&](int) { library.barrier(); });
}

/// Measures all that the options ask for. Returns the process's exit code.
template <class Library>
int sweep(Library& library, const Options& options) {
  const std::vector<Cell> cells = plan(options, library.size());
  // Only now: a library that starts on one core takes the host for oversubscribed, and yields.
  if (options.pin) pin_to_core(library.local_rank());
  Buffers buffers(std::ranges::max(cells, {}, &Cell::bytes).bytes());

  Placement placement(library, options);

  std::optional<Report> report;
  if (library.rank() == 0) report.emplace(options, library.description(), library.size());
  std::uint64_t wrong = 0;
  for (const Cell& cell : cells) {
    const Result result = measure(library, options, cell, buffers, placement);
    wrong += result.wrong.value_or(0);
    if (report) report->add(cell, result);
  }
  if (report) report->finish(wrong);
  // A launcher may stop rank 0 as soon as another rank exits with a failure.
  library.barrier();
  return wrong == 0 ? 0 : 1;
}

}  // namespace bench
