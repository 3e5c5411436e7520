#pragma once

// Reads the variables that schedulers and MPI launchers give the processes that they start.
// torchrun and `rankwise run` set RANK and WORLD_SIZE themselves.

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
  /// It is equal for this job's ranks and differs for any other job's, or is empty if that is
  /// unknown.
  std::string job{};
  /// The first of several hosts, if the launcher names it, and whether this process is on it.
  std::optional<std::string> first_host{};
  bool on_first_host = false;

  /// Reads the innermost launcher's variables. A bad one throws std::invalid_argument.
  static std::optional<LauncherInfo> find();

  /// Whether it describes a process with that rank and size, where they are known. One launched
  /// process may start ranks of its own, which inherit its variables.
  bool fits(std::optional<int> known_rank, std::optional<int> known_size) const {
    return known_rank.value_or(rank) == rank && known_size.value_or(size) == size;
  }
};

/// The variable by which the user or a launcher names this job, such as "SLURM_JOB_ID=812", or
/// empty.
std::string job_id();

/// Names the launch that started this process, if it started exactly that many ranks. Otherwise it
/// is empty. RANKWISE_JOB_ID takes its place, whatever the size.
std::string launch_id(int world_size);

/// Call it for a process that was given no rank. It throws std::invalid_argument if the variables
/// of an unknown launcher say that the process is one of several.
void refuse_unknown_launcher(const std::optional<LauncherInfo>& launch);

/// Throws std::invalid_argument in the shell of `srun --pty`, whose other tasks run no program.
void refuse_interactive_step(const LauncherInfo& launch);

/// Returns LOCAL_RANK, or else the launcher's local rank if it started that rank of a job of that
/// size.
std::optional<int> given_local_rank(std::optional<int> rank, std::optional<int> size);

}  // namespace rankwise::bootstrap
