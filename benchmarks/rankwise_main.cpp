// The benchmark on rankwise.

#include <fmt/core.h>
#include <rankwise/rankwise.h>

#include <exception>
#include <string>

#include "sweep.h"

namespace {

class Rankwise {
 public:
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

  void select(const bench::Cell& cell) {
    type_ = rankwise::DType::named(cell.type.name, cell.type.size);
    op_ = rankwise::parse_reduce_op(cell.op.name);
  }

  void barrier() const { group_.barrier(); }
  void all_reduce(void* data, std::size_t count) const {
    group_.all_reduce({data, count, type_}, op_);
  }
  void all_reduce(const void* in, void* out, std::size_t count) const {
    group_.all_reduce({in, count, type_}, {out, count, type_}, op_);
  }
  void broadcast(void* data, std::size_t count, int root) const {
    group_.broadcast({data, count, type_}, root);
  }
  void all_gather(const void* in, void* out, std::size_t count) const {
    group_.all_gather({in, count, type_}, {out, count * ranks_, type_});
  }
  void reduce(const void* in, void* out, std::size_t count, int root) const {
    group_.reduce({in, count, type_}, {out, count, type_}, root, op_);
  }
  void reduce_scatter(const void* in, void* out, std::size_t count) const {
    group_.reduce_scatter({in, count * ranks_, type_}, {out, count, type_}, op_);
  }
  void all_to_all(const void* in, void* out, std::size_t count) const {
    group_.all_to_all({in, count * ranks_, type_}, {out, count * ranks_, type_});
  }
  void gather(const void* in, void* out, std::size_t count, int root) const {
    group_.gather({in, count, type_}, {out, count * ranks_, type_}, root);
  }
  void scatter(const void* in, void* out, std::size_t count, int root) const {
    group_.scatter({in, count * ranks_, type_}, {out, count, type_}, root);
  }
  void send(const void* in, std::size_t count, int to) const {
    group_.send({in, count, type_}, to);
  }
  void recv(void* out, std::size_t count, int from) const {
    group_.recv({out, count, type_}, from);
  }
  void send_recv(const void* in, void* out, std::size_t count, int to, int from) const {
    const rankwise::Work sending = group_.isend({in, count, type_}, to);
    recv(out, count, from);
    sending.wait();
  }

 private:
  rankwise::Group group_;
  int ranks_ = group_.size();
  rankwise::DType type_;
  rankwise::ReduceOp op_{};
};

}  // namespace

int main(int argc, char** argv) {
  int rank = 0;
  try {
    rank = rankwise::get_rank();
    const bench::Options options = bench::parse_options({argv + 1, argv + argc});
    if (options.help) {
      if (rank == 0) fmt::print("{}", bench::help_text());
      return 0;
    }
    Rankwise library;
    return bench::sweep(library, options);
  } catch (const bench::UsageError& error) {
    if (rank == 0) fmt::print(stderr, "rankwise-bench: {}\n", error.what());
    return 2;
  } catch (const std::exception& error) {
    fmt::print(stderr, "rankwise-bench, rank {}: {}\n", rank, error.what());
    return 1;
  }
}
