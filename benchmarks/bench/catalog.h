#pragma once

// What can be measured. It names nothing of rankwise, since the MPI builds share it.

#include <array>
#include <cstddef>
#include <string_view>

namespace bench {

enum class Kind {
  AllReduce,
  Broadcast,
  AllGather,
  Barrier,
  Reduce,
  ReduceScatter,
  AllToAll,
  Gather,
  Scatter,
  SendRecv,  ///< Every rank sends to the next and receives from the one before.
  PingPong,  ///< Pairs of ranks take turns, so a call is a one-way trip.
};

struct Collective {
  Kind kind;
  std::string_view name;
  bool reduces = false;
  bool rooted = false;
  bool input_per_rank = false;  ///< The input has one part for each rank.
  bool output_per_rank = false;
  bool point_to_point = false;
};

inline constexpr std::array<Collective, 11> kCollectives{{
    {.kind = Kind::AllReduce, .name = "all_reduce", .reduces = true},
    {.kind = Kind::Broadcast, .name = "broadcast", .rooted = true},
    {.kind = Kind::AllGather, .name = "all_gather", .output_per_rank = true},
    {.kind = Kind::Barrier, .name = "barrier"},
    {.kind = Kind::Reduce, .name = "reduce", .reduces = true, .rooted = true},
    {.kind = Kind::ReduceScatter,
     .name = "reduce_scatter",
     .reduces = true,
     .input_per_rank = true},
    {.kind = Kind::AllToAll, .name = "all_to_all", .input_per_rank = true, .output_per_rank = true},
    {.kind = Kind::Gather, .name = "gather", .rooted = true, .output_per_rank = true},
    {.kind = Kind::Scatter, .name = "scatter", .rooted = true, .input_per_rank = true},
    {.kind = Kind::SendRecv, .name = "send_recv", .point_to_point = true},
    {.kind = Kind::PingPong, .name = "ping_pong", .point_to_point = true},
}};

struct Type {
  std::string_view name;
  std::size_t size;
  bool floating;
  int exact;  ///< Every whole number from 0 to this can be stored.
  std::string_view alias{};
};

inline constexpr std::array<Type, 12> kTypes{{
    {"int8", 1, false, 127},
    {"uint8", 1, false, 255},
    {"int16", 2, false, 32767},
    {"uint16", 2, false, 65535},
    {"int32", 4, false, 1 << 24},
    {"uint32", 4, false, 1 << 24},
    {"int64", 8, false, 1 << 24},
    {"uint64", 8, false, 1 << 24},
    {"float16", 2, true, 2048, "half"},
    {"bfloat16", 2, true, 256},
    {"float32", 4, true, 1 << 24, "float"},
    {"float64", 8, true, 1 << 24, "double"},
}};

enum class Fold { Sum, Avg, Prod, Min, Max, Band, Bor, Bxor };

struct Operator {
  Fold fold;
  std::string_view name;
  bool on_integers = true;
  bool on_floats = true;
};

inline constexpr std::array<Operator, 8> kOperators{{
    {.fold = Fold::Sum, .name = "sum"},
    {.fold = Fold::Avg, .name = "avg", .on_integers = false},
    {.fold = Fold::Prod, .name = "prod"},
    {.fold = Fold::Min, .name = "min"},
    {.fold = Fold::Max, .name = "max"},
    {.fold = Fold::Band, .name = "band", .on_floats = false},
    {.fold = Fold::Bor, .name = "bor", .on_floats = false},
    {.fold = Fold::Bxor, .name = "bxor", .on_floats = false},
}};

}  // namespace bench
