#pragma once

// The measuring loop, the same for every library. A `Library` has:
//
//   rank(), size(), local_rank(), description()
//   max(double), sum(std::uint64_t)   over all ranks, for the bookkeeping
//   select(cell)                      fixes the type and operator of the calls that follow
//   one method for each call below    whose `count` is that of one rank's part
//
// One that is OnGpu also has copies of the buffers, and a stream. One may have allocate_shared().

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "data.h"
#include "options.h"
#include "placement.h"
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

/// The first and the last root of a cell's calls. A ping-pong alternates like a root among two.
inline std::pair<int, int> roots_of(const Cell& cell) {
  if (cell.collective.kind == Kind::PingPong) return {0, 1};
  return {cell.root.value_or(0), cell.root.value_or(cell.ranks - 1)};
}

/// The seconds of one `call(root)` on the slowest rank, in the median batch.
template <class Library, class Call>
double time_call(Library& library, const Options& options, const Cell& cell,
                 Placement<Library>& placement, Call call) {
  const std::pair<int, int> roots = roots_of(cell);
  const auto repeat = [&](int calls) {
    for (int i = 0, root = roots.first; i < calls; ++i) {
      call(root);
      root = root == roots.second ? roots.first : root + 1;
    }
    if constexpr (OnGpu<Library>) library.synchronize();
  };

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
  return (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
}

template <class Library>
Limits measure_limits(Library& library, const Options& options, const Cell& cell, Buffers& buffers,
                      Placement<Library>& placement) {
  Cell flags = cell;
  flags.warmup = flags.iterations = options.iterations.value_or(2000);
  const int rank = library.rank();
  // With one root throughout, since ranks that took turns would copy side by side.
  const auto copy = [&](int) {
    if (options.rewrite) buffers.rewrite(cell, rank, 0);
    buffers.copy(cell, rank, 0);
  };
  return {time_call(library, options, flags, placement, [&](int) { placement.exchange(); }),
          time_call(library, options, cell, placement, copy)};
}

/// Measures and checks `call(root)`.
template <class Library, class Call>
Result measure_call(Library& library, const Options& options, const Cell& cell, Buffers& buffers,
                    Placement<Library>& placement, Call call) {
  const auto [first_root, last_root] = roots_of(cell);
  const int rank = library.rank();
  const auto prepare = [&](int root) {
    buffers.prepare(cell, rank, root);
    if constexpr (OnGpu<Library>) library.upload(cell, buffers);
  };
  const auto after_rewriting = [&](int root) {
    buffers.rewrite(cell, rank, root);
    call(root);
  };

  prepare(first_root);
  const double seconds = options.rewrite && !OnGpu<Library>
                             ? time_call(library, options, cell, placement, after_rewriting)
                             : time_call(library, options, cell, placement, call);
  if (!options.check) return {seconds, std::nullopt};

  const auto check = [&](int root) {
    prepare(root);
    call(root);
    if constexpr (OnGpu<Library>) library.download(cell, buffers);
    return buffers.count_wrong(cell, rank, root);
  };
  std::uint64_t wrong = check(first_root);
  const bool one_way = cell.collective.rooted || cell.collective.kind == Kind::PingPong;
  if (one_way && last_root != first_root) wrong += check(last_root);
  return {seconds, library.sum(wrong)};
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

template <class Library>
Buffers::Memory allocate(Library& library, const Options& options, std::size_t bytes) {
  if (!options.shared) return Buffers::allocate(bytes);
  if constexpr (requires { library.allocate_shared(bytes); }) return library.allocate_shared(bytes);
  throw UsageError("--shared needs rankwise");
}

/// Measures all that the options ask for. Returns the process's exit code.
template <class Library>
int sweep(Library& library, const Options& options) {
  const std::vector<Cell> cells = plan(options, library.size());
  // Only now: an MPI that starts on one core takes the host for oversubscribed, and yields.
  if (options.pin) pin_to_core(library.local_rank());
  Buffers buffers(std::ranges::max(cells, {}, &Cell::bytes).bytes(),
                  [&](std::size_t bytes) { return allocate(library, options, bytes); });

  Placement placement(library, options);

  std::optional<Report> report;
  if (library.rank() == 0) report.emplace(options, library.description(), library.size());
  std::uint64_t wrong = 0;
  for (const Cell& cell : cells) {
    Result result = measure(library, options, cell, buffers, placement);
    if (options.limits) result.limits = measure_limits(library, options, cell, buffers, placement);
    wrong += result.wrong.value_or(0);
    if (report) report->add(cell, result);
  }
  if (report) report->finish(wrong);
  // A launcher may stop rank 0 as soon as another rank exits with a failure.
  library.barrier();
  return wrong == 0 ? 0 : 1;
}

}  // namespace bench
