#include "init/launch.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdint>
#include <fstream>
#include <stdexcept>

#include "base/environment.h"
#include "base/text.h"
#include "init/node_list.h"

namespace rankwise::init {
namespace {

/// From here up, Slurm's step ids stand for a batch script or an interactive shell.
constexpr std::uint32_t kFirstSpecialStep = 0xfffffff0;

std::optional<int> count(const char* name) { return env::integer(name, 1, env::kMaxWorldSize); }

std::optional<Launch> read(Launch launch, const char* local_rank_variable) {
  const auto size = count(launch.size_variable);
  const auto rank = size ? env::integer(launch.rank_variable, 0, *size - 1) : std::nullopt;
  if (!size || !rank) return std::nullopt;
  launch.size = *size;
  launch.rank = *rank;
  launch.local_rank = env::integer(local_rank_variable, 0, *size - 1).value_or(0);
  return launch;
}

bool started_with(int pid, std::string_view variable) {
  std::ifstream file(fmt::format("/proc/{}/environ", pid));
  for (std::string entry; std::getline(file, entry, '\0');) {
    if (entry.starts_with(variable)) return true;
  }
  return false;
}

int parent_of(int pid) {
  std::ifstream file(fmt::format("/proc/{}/status", pid));
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("PPid:")) return parse_number<int>(trim(line.substr(5))).value_or(0);
  }
  return 0;
}

/// MPICH gives a job no name, but one process starts all the ranks of a host: the nearest ancestor
/// that is not itself a rank or a rank's wrapper.
std::string name_of_starter() {
  int pid = getppid();
  while (pid > 1 && started_with(pid, "MPI_LOCALRANKID=")) pid = parent_of(pid);
  if (pid <= 1) return {};  // It has died, or lies outside this rank's container.
  struct stat processes {};
  stat("/proc/self/ns/pid", &processes);
  return fmt::format("process {} of {}", pid, processes.st_ino);
}

std::optional<Launch> open_mpi() {
  auto launch = read({"Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                     "OMPI_COMM_WORLD_LOCAL_RANK");
  if (!launch) return launch;
  launch->one_host = count("OMPI_COMM_WORLD_LOCAL_SIZE") == launch->size;
  launch->job = env::setting("PMIX_NAMESPACE").value_or("");
  // The name comes from mpirun's pid, which containers repeat. Its port they cannot share.
  if (launch->one_host) launch->job += env::setting("PMIX_SERVER_URI2").value_or("");
  return launch;
}

std::optional<Launch> mpich() {
  // `srun --mpi=pmi2` sets the PMI variables too, but not this one.
  const auto local_size = count("MPI_LOCALNRANKS");
  auto launch =
      local_size ? read({"MPICH", "PMI_RANK", "PMI_SIZE"}, "MPI_LOCALRANKID") : std::nullopt;
  if (!launch) return launch;
  launch->one_host = local_size == launch->size;
  if (launch->one_host) launch->job = name_of_starter();
  return launch;
}

std::optional<Launch> slurm() {
  const auto step = parse_number<std::uint32_t>(env::setting("SLURM_STEP_ID").value_or(""));
  if (!step || *step >= kFirstSpecialStep) return std::nullopt;
  auto launch = read({"Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}, "SLURM_LOCALID");
  if (!launch) return launch;
  if (const auto job = env::setting("SLURM_JOB_ID")) {
    launch->job = fmt::format("step {}.{}", *job, *step);
  }
  const auto list = env::setting("SLURM_STEP_NODELIST");
  if (!list) return launch;
  try {
    const auto hosts = expand_node_list(*list);
    launch->one_host = hosts.size() == 1;
    if (!launch->one_host) launch->first_host = hosts.front();
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(
        fmt::format("SLURM_STEP_NODELIST=\"{}\" is not a node list: {}", *list, error.what()));
  }
  launch->on_first_host = env::integer("SLURM_NODEID", 0, kMaxNodes).value_or(0) == 0;
  return launch;
}

}  // namespace

std::optional<Launch> Launch::find() {
  // In an allocation, mpirun starts its helpers with srun, so its ranks have Slurm's variables too.
  for (const auto launcher : {open_mpi, mpich, slurm}) {
    if (auto launch = launcher()) return launch;
  }
  return std::nullopt;
}

std::optional<int> given_local_rank(std::optional<int> rank, std::optional<int> size) {
  if (const auto local_rank = env::local_rank()) return local_rank;
  const auto launch = Launch::find();
  if (!launch || !launch->fits(rank, size)) return std::nullopt;
  return launch->local_rank;
}

}  // namespace rankwise::init
