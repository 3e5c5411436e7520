#pragma once

#include <functional>
#include <thread>
#include <vector>

#include "rankwise/rankwise.h"
#include "support.h"

namespace rankwise::test {

/// Runs `body(rank)` on that many threads. An exception fails the test.
inline void on_threads(int size, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&body, rank] {
      try {
        body(rank);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << rank << ": " << error.what();
      }
    });
  }
}

/// A store such as a launcher hosts, and the options to meet there.
class JobStore {
 public:
  /// For a composed backend, the ranks lie on hosts of unequal sizes, and not consecutively.
  GroupOptions options(int rank, int size, const std::string& backend = "shm") const {
    return {.backend = backend,
            .rank = rank,
            .world_size = size,
            .master_addr = "127.0.0.1",
            .master_port = store_.port(),
            .timeout = kPatience,
            .host_id = std::string(backend.starts_with("shm+") ? 1 : 0, "abacbaab"[rank % 8])};
  }

 private:
  TCPStore store_{"127.0.0.1", 0, {.is_server = true}};
};

/// Runs `body` on every rank of a new group.
inline void on_ranks(int size, const std::string& backend,
                     const std::function<void(const Group&)>& body) {
  const JobStore job_store;
  on_threads(size, [&](int rank) {
    const Group group(job_store.options(rank, size, backend));
    body(group);
    group.close();
  });
}

inline const auto kBackends =
    testing::Values("shm", "tcp", "shm+tcp", "gloo", "shm+gloo", "ucx", "shm+ucx");

}  // namespace rankwise::test
