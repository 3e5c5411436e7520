#pragma once

// The default group, and the calls of Group as free functions on it.

#include <exception>
#include <functional>
#include <type_traits>
#include <utility>

#include "rankwise/group.h"

namespace rankwise {

/// Makes and returns the default group. It is closed at exit, if not before.
RANKWISE_API Group init_process_group(const GroupOptions& options = {});

/// Closes the default group and those split from it. Does nothing if there is none.
RANKWISE_API void destroy_process_group();

/// Shrinks the default group, and makes the result the default.
RANKWISE_API Group shrink(std::optional<Seconds> timeout = std::nullopt);

/// Grows the default group, and makes the result the default.
RANKWISE_API Group grow(std::optional<Seconds> timeout = std::nullopt);

/// Throws Error if there is none.
RANKWISE_API Group default_group();

RANKWISE_API bool is_initialized();

/// Whether the default group exists and has more than one rank.
RANKWISE_API bool is_distributed();

/// Without a default group these report the launcher's variables, or a job of one rank.
RANKWISE_API int get_rank();
RANKWISE_API int get_world_size();
RANKWISE_API int get_local_rank();
RANKWISE_API std::optional<std::string> get_master_addr();
RANKWISE_API std::optional<int> get_master_port();

inline std::string get_backend() { return default_group().backend(); }

/// Distinct TCP ports that were free a moment ago, at most 512. Another process may take one
/// first, so prefer a TCPStore on port 0 where you can.
RANKWISE_API std::vector<int> get_free_ports(int count);
inline int find_free_port() { return get_free_ports(1).front(); }

/// Runs `function`, then waits for all ranks. If it throws, the exception goes on and the other
/// ranks get an AbortedError that names this one. A plain call when not distributed.
template <class Function>
decltype(auto) synchronized(Function&& function);

/// Runs `function` on rank 0, and only then on the others. Failure on rank 0 is as above.
template <class Function>
decltype(auto) main_first(Function&& function);

inline void barrier() { default_group().barrier(); }
inline void broadcast(Buffer x, int src = 0) { default_group().broadcast(x, src); }
inline void all_reduce(Buffer x, ReduceOp op = ReduceOp::Sum) { default_group().all_reduce(x, op); }
inline void all_reduce(ConstBuffer x, Buffer out, ReduceOp op = ReduceOp::Sum) {
  default_group().all_reduce(x, out, op);
}
inline void reduce(Buffer x, int dst = 0, ReduceOp op = ReduceOp::Sum) {
  default_group().reduce(x, dst, op);
}
inline void reduce(ConstBuffer x, Buffer out, int dst = 0, ReduceOp op = ReduceOp::Sum) {
  default_group().reduce(x, out, dst, op);
}
inline void all_gather(ConstBuffer x, Buffer out) { default_group().all_gather(x, out); }
inline void gather(ConstBuffer x, Buffer out, int dst = 0) { default_group().gather(x, out, dst); }
inline void scatter(ConstBuffer x, Buffer out, int src = 0) {
  default_group().scatter(x, out, src);
}
inline void reduce_scatter(ConstBuffer x, Buffer out, ReduceOp op = ReduceOp::Sum) {
  default_group().reduce_scatter(x, out, op);
}
inline void all_to_all(ConstBuffer x, Buffer out) { default_group().all_to_all(x, out); }
template <std::ranges::contiguous_range Range>
auto all_gather_v(const Range& x) {
  return default_group().all_gather_v(x);
}
template <std::ranges::contiguous_range Range>
auto all_to_all_v(const std::vector<Range>& parts) {
  return default_group().all_to_all_v(parts);
}
template <std::ranges::contiguous_range Range>
auto gather_v(const Range& x, int dst = 0) {
  return default_group().gather_v(x, dst);
}
template <std::ranges::contiguous_range Range>
auto scatter_v(const std::vector<Range>& parts, int src = 0) {
  return default_group().scatter_v(parts, src);
}
inline void scan(ConstBuffer x, Buffer out, ReduceOp op = ReduceOp::Sum, bool exclusive = false) {
  default_group().scan(x, out, op, exclusive);
}
inline void scan(Buffer x, ReduceOp op = ReduceOp::Sum, bool exclusive = false) {
  default_group().scan(x, op, exclusive);
}

inline void send(ConstBuffer x, int dst, std::int64_t tag = 0) {
  default_group().send(x, dst, tag);
}
inline int recv(Buffer x, int src = kAnySource, std::int64_t tag = 0) {
  return default_group().recv(x, src, tag);
}
template <class T>
std::vector<T> recv_v(int src = kAnySource, std::int64_t tag = 0) {
  return default_group().recv_v<T>(src, tag);
}
inline int sendrecv(ConstBuffer x, std::optional<int> dst, Buffer out, std::optional<int> src,
                    std::int64_t tag = 0) {
  return default_group().sendrecv(x, dst, out, src, tag);
}
inline Message probe(int src = kAnySource, std::int64_t tag = 0) {
  return default_group().probe(src, tag);
}
inline std::optional<Message> try_probe(int src = kAnySource, std::int64_t tag = 0) {
  return default_group().try_probe(src, tag);
}
inline Work isend(ConstBuffer x, int dst, std::int64_t tag = 0) {
  return default_group().isend(x, dst, tag);
}
inline Work irecv(Buffer x, int src = kAnySource, std::int64_t tag = 0) {
  return default_group().irecv(x, src, tag);
}
inline std::vector<Work> batch_p2p(std::span<const Op> ops) {
  return default_group().batch_p2p(ops);
}

inline std::string broadcast_object(std::string_view object, int src = 0) {
  return default_group().broadcast_object(object, src);
}
inline std::vector<std::string> all_gather_object(std::string_view object) {
  return default_group().all_gather_object(object);
}
inline std::vector<std::string> gather_object(std::string_view object, int dst = 0) {
  return default_group().gather_object(object, dst);
}
inline std::string scatter_object(const std::vector<std::string>& objects, int src = 0) {
  return default_group().scatter_object(objects, src);
}
inline void send_object(std::string_view object, int dst, std::int64_t tag = 0) {
  default_group().send_object(object, dst, tag);
}
inline std::string recv_object(int src = kAnySource, std::int64_t tag = 0) {
  return default_group().recv_object(src, tag);
}

template <class Function>
decltype(auto) synchronized(Function&& function) {
  if (!is_distributed()) return std::invoke(function);
  const Group group = default_group();
  try {
    if constexpr (std::is_void_v<std::invoke_result_t<Function&>>) {
      std::invoke(function);
      group.barrier();
    } else {
      decltype(auto) result = std::invoke(function);
      group.barrier();
      return result;
    }
  } catch (const std::exception& error) {
    group.abort(error.what());
    throw;
  } catch (...) {
    group.abort("a synchronized function threw");
    throw;
  }
}

template <class Function>
decltype(auto) main_first(Function&& function) {
  if (!is_distributed() || get_rank() == 0) return synchronized(function);
  barrier();
  return std::invoke(function);
}

}  // namespace rankwise
