#pragma once

#include <fmt/format.h>
#include <rankwise/rankwise.h>

#include <string>

#include "plan.h"

namespace bench {

/// A Library for sweep.h.
class Rankwise {
 public:
  explicit Rankwise(rankwise::Group group) : group_(std::move(group)) {}

  int rank() const { return group_.rank(); }
  int size() const { return ranks_; }
  int local_rank() const { return group_.local_rank(); }
  std::string description() const {
    return fmt::format("rankwise {} ({}, {})", rankwise::version(), group_.backend(),
                       rankwise::simd_level());
  }

  double max(double value) const {
    group_.all_reduce({&value, 1}, rankwise::ReduceOp::Max);
    return value;
  }
  std::uint64_t sum(std::uint64_t value) const {
    group_.all_reduce({&value, 1});
    return value;
  }

  std::shared_ptr<std::byte> allocate_shared(std::size_t bytes) const {
    return group_.empty(bytes, 1);
  }

  void select(const Cell& cell) {
    type_ = rankwise::DType::named(cell.type.name, cell.type.size);
    op_ = rankwise::parse_reduce_op(cell.op.name);
  }

  void barrier() const { group_.barrier(); }
  void all_reduce(void* data, std::size_t count) const {
    group_.all_reduce(view(data, count), op_);
  }
  void all_reduce(const void* in, void* out, std::size_t count) const {
    group_.all_reduce(view(in, count), view(out, count), op_);
  }
  void broadcast(void* data, std::size_t count, int root) const {
    group_.broadcast(view(data, count), root);
  }
  void all_gather(const void* in, void* out, std::size_t count) const {
    group_.all_gather(view(in, count), view(out, count * ranks_));
  }
  void reduce(const void* in, void* out, std::size_t count, int root) const {
    group_.reduce(view(in, count), view(out, count), root, op_);
  }
  void reduce_scatter(const void* in, void* out, std::size_t count) const {
    group_.reduce_scatter(view(in, count * ranks_), view(out, count), op_);
  }
  void all_to_all(const void* in, void* out, std::size_t count) const {
    group_.all_to_all(view(in, count * ranks_), view(out, count * ranks_));
  }
  void gather(const void* in, void* out, std::size_t count, int root) const {
    group_.gather(view(in, count), view(out, count * ranks_), root);
  }
  void scatter(const void* in, void* out, std::size_t count, int root) const {
    group_.scatter(view(in, count * ranks_), view(out, count), root);
  }
  void send(const void* in, std::size_t count, int to) const { group_.send(view(in, count), to); }
  void recv(void* out, std::size_t count, int from) const { group_.recv(view(out, count), from); }
  void send_recv(const void* in, void* out, std::size_t count, int to, int from) const {
    const rankwise::Work sending = group_.isend(view(in, count), to);
    recv(out, count, from);
    sending.wait();
  }

 protected:
  template <class Void>
  rankwise::BasicBuffer<Void> view(Void* data, std::size_t count) const {
    return rankwise::BasicBuffer<Void>(data, count, type_).on_gpu(place_.device, place_.stream);
  }

  rankwise::Group group_;
  rankwise::Gpu place_;
  int ranks_ = group_.size();
  rankwise::DType type_;
  rankwise::ReduceOp op_{};
};

/// The main function of a benchmark. `body` takes the options, and returns the exit code.
template <class Body>
int main_on_rankwise(int argc, char** argv, Body body) {
  int rank = 0;
  try {
    rank = rankwise::get_rank();
    const Options options = parse_options({argv + 1, argv + argc});
    if (!options.help) return body(options);
    if (rank == 0) fmt::print("{}", help_text());
    return 0;
  } catch (const UsageError& error) {
    if (rank == 0) fmt::print(stderr, "rankwise-bench: {}\n", error.what());
    return 2;
  } catch (const std::exception& error) {
    fmt::print(stderr, "rankwise-bench, rank {}: {}\n", rank, error.what());
    return 1;
  }
}

}  // namespace bench
