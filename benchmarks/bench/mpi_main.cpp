// The benchmark on MPI. compare/one_host.py builds it.

#include <fmt/format.h>
#include <mpi.h>

#include <climits>
#include <exception>
#include <map>
#include <string>
#include <string_view>

#include "sweep.h"

namespace {

template <class Handle>
Handle look_up(const std::map<std::string_view, Handle>& handles, std::string_view name) {
  const auto found = handles.find(name);
  if (found == handles.end()) throw bench::UsageError(fmt::format("MPI has no {}", name));
  return found->second;
}

class Mpi {
 public:
  Mpi() {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
  }

  int rank() const { return rank_; }
  int size() const { return size_; }
  int local_rank() const { return rank_; }
  std::string description() const {
#ifdef OPEN_MPI
    return fmt::format("Open MPI {}.{}.{}", OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION,
                       OMPI_RELEASE_VERSION);
#else
    return "MPICH " MPICH_VERSION;
#endif
  }

  double max(double value) const {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return value;
  }
  std::uint64_t sum(std::uint64_t value) const {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    return value;
  }

  void select(const bench::Cell& cell) {
    if (cell.count > INT_MAX) throw bench::UsageError("MPI's counts end at 2^31 - 1");
    type_ = look_up<MPI_Datatype>({{"int8", MPI_INT8_T},
                                   {"uint8", MPI_UINT8_T},
                                   {"int16", MPI_INT16_T},
                                   {"uint16", MPI_UINT16_T},
                                   {"int32", MPI_INT32_T},
                                   {"uint32", MPI_UINT32_T},
                                   {"int64", MPI_INT64_T},
                                   {"uint64", MPI_UINT64_T},
                                   {"float32", MPI_FLOAT},
                                   {"float64", MPI_DOUBLE}},
                                  cell.type.name);
    op_ = look_up<MPI_Op>({{"sum", MPI_SUM},
                           {"prod", MPI_PROD},
                           {"min", MPI_MIN},
                           {"max", MPI_MAX},
                           {"band", MPI_BAND},
                           {"bor", MPI_BOR},
                           {"bxor", MPI_BXOR}},
                          cell.op.name);
  }

  void barrier() const { MPI_Barrier(MPI_COMM_WORLD); }
  void all_reduce(void* data, int count) const { all_reduce(MPI_IN_PLACE, data, count); }
  void all_reduce(const void* in, void* out, int count) const {
    MPI_Allreduce(in, out, count, type_, op_, MPI_COMM_WORLD);
  }
  void broadcast(void* data, int count, int root) const {
    MPI_Bcast(data, count, type_, root, MPI_COMM_WORLD);
  }
  void all_gather(const void* in, void* out, int count) const {
    MPI_Allgather(in, count, type_, out, count, type_, MPI_COMM_WORLD);
  }
  void reduce(const void* in, void* out, int count, int root) const {
    MPI_Reduce(in, out, count, type_, op_, root, MPI_COMM_WORLD);
  }
  void reduce_scatter(const void* in, void* out, int count) const {
    MPI_Reduce_scatter_block(in, out, count, type_, op_, MPI_COMM_WORLD);
  }
  void all_to_all(const void* in, void* out, int count) const {
    MPI_Alltoall(in, count, type_, out, count, type_, MPI_COMM_WORLD);
  }
  void gather(const void* in, void* out, int count, int root) const {
    MPI_Gather(in, count, type_, out, count, type_, root, MPI_COMM_WORLD);
  }
  void scatter(const void* in, void* out, int count, int root) const {
    MPI_Scatter(in, count, type_, out, count, type_, root, MPI_COMM_WORLD);
  }
  void send(const void* in, int count, int to) const {
    MPI_Send(in, count, type_, to, 0, MPI_COMM_WORLD);
  }
  void recv(void* out, int count, int from) const {
    MPI_Recv(out, count, type_, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }
  void send_recv(const void* in, void* out, int count, int to, int from) const {
    MPI_Sendrecv(in, count, type_, to, 0, out, count, type_, from, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
  }

 private:
  int rank_ = 0;
  int size_ = 0;
  MPI_Datatype type_{};
  MPI_Op op_{};
};

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  Mpi library;
  int code = 0;
  try {
    const bench::Options options = bench::parse_options({argv + 1, argv + argc});
    if (!options.help) {
      code = bench::sweep(library, options);
    } else if (library.rank() == 0) {
      fmt::print("{}", bench::help_text());
    }
  } catch (const bench::UsageError& error) {
    if (library.rank() == 0) fmt::print(stderr, "mpi-bench: {}\n", error.what());
    code = 2;
  } catch (const std::exception& error) {
    fmt::print(stderr, "mpi-bench, rank {}: {}\n", library.rank(), error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
  return code;
}
