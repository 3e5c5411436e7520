#pragma once

// What Open MPI, MPICH and Slurm tell a process that they started. torchrun and `rankwise run` use
// RANK and WORLD_SIZE themselves.

#include <optional>
#include <string>

namespace rankwise::bootstrap {

struct LauncherInfo {
  const char* launcher;  ///< Such as "Open MPI".
  const char* rank_variable;
  const char* size_variable;
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  bool one_host = false;
  /// The same for the job's ranks and for no other job's. Empty if there is nothing to go by.
  std::string job{};
  /// The first of several hosts, if the launcher names it, and whether this process is on it.
  std::optional<std::string> first_host{};
  bool on_first_host = false;

  /// That of the innermost launcher. A bad variable throws std::invalid_argument.
  static std::optional<LauncherInfo> find();

  /// Whether it describes a process with that rank and size, where they are known. One launched
  /// process may start ranks of its own, which inherit its variables.
  bool fits(std::optional<int> known_rank, std::optional<int> known_size) const {
    return known_rank.value_or(rank) == rank && known_size.value_or(size) == size;
  }
};

/// Names the launch that started this process, if it started exactly that many ranks. Otherwise it
/// is empty. RANKWISE_JOB_ID takes its place, whatever the size.
std::string launch_id(int world_size);

/// For a process that was given no rank, and would take `launch` or be alone. Throws
/// std::invalid_argument if the variables of a launcher that we do not know say that it is one of
/// several.
void refuse_unknown_launcher(const std::optional<LauncherInfo>& launch);

/// Throws std::invalid_argument in the shell of `srun --pty`, whose other tasks run no program.
void refuse_interactive_step(const LauncherInfo& launch);

/// LOCAL_RANK, or else the launcher's word for it if it started that rank of a job of that size. It
/// need not follow the order of the ranks.
std::optional<int> given_local_rank(std::optional<int> rank, std::optional<int> size);

}  // namespace rankwise::bootstrap
