#include "bootstrap/launcher_env.h"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "base/environment.h"
#include "base/text.h"
#include "bootstrap/hostlist.h"

namespace rankwise::bootstrap {
namespace {

/// From here up, Slurm's step ids stand for a batch script or an interactive shell.
constexpr std::uint32_t kFirstSpecialStep = 0xfffffff0;

std::optional<int> count(const char* name) { return env::integer(name, 1, env::kMaxWorldSize); }

std::optional<LauncherInfo> read(LauncherInfo launch, const char* local_rank_variable) {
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

std::optional<LauncherInfo> open_mpi() {
  auto launch = read({"Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                     "OMPI_COMM_WORLD_LOCAL_RANK");
  if (!launch) return launch;
  launch->one_host = count("OMPI_COMM_WORLD_LOCAL_SIZE") == launch->size;
  launch->job = env::setting("PMIX_NAMESPACE").value_or("");
  // The name comes from mpirun's pid, which containers repeat, so its port is added.
  if (launch->one_host) launch->job += env::setting("PMIX_SERVER_URI2").value_or("");
  return launch;
}

std::optional<LauncherInfo> mpich() {
  // `srun --mpi=pmi2` sets the PMI variables too, but not this one.
  const auto local_size = count("MPI_LOCALNRANKS");
  // Intel MPI's launcher is a version of MPICH's that names its jobs.
  const auto intel_job = env::setting("I_MPI_HYDRA_UUID");
  const char* const name = intel_job ? "Intel MPI" : "MPICH";
  auto launch = local_size ? read({name, "PMI_RANK", "PMI_SIZE"}, "MPI_LOCALRANKID") : std::nullopt;
  if (!launch) return launch;
  launch->one_host = local_size == launch->size;
  launch->job = intel_job ? *intel_job : launch->one_host ? name_of_starter() : "";
  return launch;
}

std::optional<LauncherInfo> slurm() {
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
    const auto hosts = expand_hostlist(*list);
    launch->one_host = hosts.size() == 1;
    if (!launch->one_host) launch->first_host = hosts.front();
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(
        fmt::format("SLURM_STEP_NODELIST=\"{}\" is not a node list: {}", *list, error.what()));
  }
  launch->on_first_host = env::integer("SLURM_NODEID", 0, kMaxNodes).value_or(0) == 0;
  return launch;
}

std::optional<LauncherInfo> jsrun() {
  auto launch =
      read({"jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"}, "JSM_NAMESPACE_LOCAL_RANK");
  if (!launch) return launch;
  launch->one_host = count("JSM_NAMESPACE_LOCAL_SIZE") == launch->size;
  if (const auto step = env::setting("PMIX_NAMESPACE")) {
    launch->job = fmt::format("step {}.{}", env::setting("LSB_JOBID").value_or(""), *step);
  }
  return launch;
}

std::optional<LauncherInfo> flux() {
  auto launch = read({"Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"}, "FLUX_TASK_LOCAL_ID");
  if (!launch) return launch;
  launch->one_host = count("FLUX_JOB_NNODES") == 1;
  launch->job = env::setting("FLUX_JOB_ID").value_or("");
  // An id is unique only within one instance of Flux, whose address differs from host to host.
  if (launch->one_host) launch->job += env::setting("FLUX_URI").value_or("");
  return launch;
}

std::optional<LauncherInfo> pals() {
  if (!env::setting("PALS_APID") || !env::setting("PALS_RANKID")) return std::nullopt;
  // PALS gives the size only with Cray's PMI. With PMIx it is left to the user.
  const char* const size = env::setting("PMI_SIZE") ? "PMI_SIZE" : "WORLD_SIZE";
  auto launch = read({"Cray PALS", "PALS_RANKID", size}, "PALS_LOCAL_RANKID");
  if (!launch) return launch;
  launch->one_host = count("PALS_LOCAL_SIZE") == launch->size;
  launch->job = env::setting("PALS_APID").value();
  return launch;
}

/// SageMaker starts one process on each host, and lists the hosts as in ["algo-1","algo-2"].
std::optional<LauncherInfo> sagemaker() {
  const auto current = env::setting("SM_CURRENT_HOST");
  const std::string list = env::setting("SM_HOSTS").value_or("");
  std::vector<std::string> hosts;
  std::istringstream fields(list);
  for (std::string host; fields.ignore(std::ssize(list), '"') && std::getline(fields, host, '"');) {
    hosts.push_back(host);
  }
  if (!current || hosts.size() < 2) return std::nullopt;
  const auto own = std::ranges::find(hosts, *current);
  if (own == hosts.end()) {
    throw std::invalid_argument(
        fmt::format("SM_CURRENT_HOST={} is not one of SM_HOSTS={}", *current, list));
  }
  return LauncherInfo{.launcher = "SageMaker",
                      .rank_variable = "the place of SM_CURRENT_HOST",
                      .size_variable = "the length of SM_HOSTS",
                      .rank = static_cast<int>(own - hosts.begin()),
                      .size = static_cast<int>(hosts.size()),
                      .job = env::setting("TRAINING_JOB_NAME").value_or(list),
                      .first_host = hosts.front(),
                      .on_first_host = own == hosts.begin()};
}

bool is_slurm(const LauncherInfo& launch) { return std::string_view(launch.launcher) == "Slurm"; }

/// Whether the process is a shell or an interpreter that takes its commands from a terminal.
bool is_interactive(int pid) {
  std::error_code ignored;
  const auto input = std::filesystem::read_symlink(fmt::format("/proc/{}/fd/0", pid), ignored);
  if (!input.string().starts_with("/dev/pts/")) return false;
  std::ifstream words(fmt::format("/proc/{}/cmdline", pid));
  std::string program;
  std::getline(words, program, '\0');
  program.erase(0, program.find_last_of("/-") + 1);  // A login shell's name begins with a dash.
  program.erase(program.find_last_not_of("0123456789.") + 1);
  static constexpr std::array kShells{"sh",   "bash", "dash", "zsh",    "ksh",   "csh",
                                      "tcsh", "fish", "tmux", "screen", "python"};
  if (std::ranges::count(kShells, program) == 0) return false;
  for (std::string word; std::getline(words, word, '\0');) {
    if (!word.starts_with('-')) return false;  // A script, or the command of -c.
  }
  return true;
}

/// A variable of some launcher, and its largest value in a job of one rank.
struct Indicator {
  const char* variable;
  int alone;
};

constexpr std::array<Indicator, 19> kIndicators{{{"PMI_SIZE", 1},
                                                 {"PMI_RANK", 0},
                                                 {"PMIX_RANK", 0},
                                                 {"PMI_LOCAL_SIZE", 1},
                                                 {"MPI_LOCALNRANKS", 1},
                                                 {"OMPI_COMM_WORLD_SIZE", 1},
                                                 {"MV2_COMM_WORLD_SIZE", 1},
                                                 {"PALS_LOCAL_SIZE", 1},
                                                 {"PALS_RANKID", 0},
                                                 {"ALPS_APP_PE", 0},
                                                 {"FLUX_JOB_SIZE", 1},
                                                 {"FLUX_TASK_RANK", 0},
                                                 {"JSM_NAMESPACE_SIZE", 1},
                                                 {"HOROVOD_SIZE", 1},
                                                 {"LOCAL_WORLD_SIZE", 1},
                                                 {"PET_NNODES", 1},
                                                 {"SM_HOST_COUNT", 1},
                                                 {"SM_HOSTS", 1},
                                                 {"AWS_BATCH_JOB_NUM_NODES", 1}}};

/// Parses a number, the upper end of a range such as "1:4", or the length of a list such as
/// ["a","b"].
int amount_in(std::string_view text) {
  if (text.starts_with('[')) return static_cast<int>(std::ranges::count(text, ',')) + 1;
  return parse_number<int>(trim(text.substr(text.find(':') + 1))).value_or(0);  // npos + 1 is 0.
}

}  // namespace

std::optional<LauncherInfo> LauncherInfo::find() {
  // In an allocation, mpirun starts its helpers with srun, so its ranks have Slurm's variables too.
  // So have those of a Flux that srun has started. jsrun also sets Open MPI's variables, and on a
  // Cray, Flux and Slurm also set those of PALS.
  for (const auto launcher : {jsrun, open_mpi, mpich, flux, slurm, pals, sagemaker}) {
    if (auto launch = launcher()) return launch;
  }
  return std::nullopt;
}

std::string job_id() {
  // The user's id comes first, then the innermost launcher's. torchrun says "none" for a job
  // without a name.
  for (const char* name : {"RANKWISE_JOB_ID", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE",
                           "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"}) {
    const auto value = env::setting(name);
    if (value && value != "none") return fmt::format("{}={}", name, *value);
  }
  return {};
}

std::string launch_id(int world_size) try {
  std::string job = job_id();
  if (job.starts_with("RANKWISE_JOB_ID=")) return job;
  if (job.starts_with("TORCHELASTIC_RUN_ID=")) return env::world_size() == world_size ? job : "";
  const auto launch = LauncherInfo::find();
  if (!launch || launch->size != world_size || launch->job.empty()) return {};
  return fmt::format("{}'s launch \"{}\"", launch->launcher, launch->job);
} catch (const std::invalid_argument&) {
  return {};  // A group that is given all that it needs does not depend on those variables.
}

void refuse_unknown_launcher(const std::optional<LauncherInfo>& launch) {
  // A step of one task may be the shell from which the other launcher was run.
  if (launch && (launch->size > 1 || !is_slurm(*launch))) return;
  if (!launch && env::setting("PALS_APID") && env::setting("PALS_RANKID")) {
    throw std::invalid_argument(
        "PALS_RANKID is set, but Cray PALS gives the number of ranks only with Cray's PMI. Set "
        "WORLD_SIZE to that number before mpiexec.");
  }
  for (const auto& [variable, alone] : kIndicators) {
    const std::string value = env::setting(variable).value_or("");
    if (amount_in(value) <= alone) continue;
    throw std::invalid_argument(fmt::format(
        "{}={} says that this process is one of several, but the launcher's variables do not say "
        "which. Set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT for each, or start them with "
        "`rankwise run`. To run alone, set RANK=0 and WORLD_SIZE=1.",
        variable, value));
  }
}

void refuse_interactive_step(const LauncherInfo& launch) {
  if (!is_slurm(launch) || launch.size == 1 || !env::setting("SLURM_PTY_PORT")) return;
  // The task may be the program itself, and an srun inside the shell inherits that variable.
  const auto task = parse_number<int>(env::setting("SLURM_TASK_PID").value_or(""));
  if (task && !is_interactive(*task)) return;
  throw std::invalid_argument(fmt::format(
      "this is the shell of `srun --pty`, with SLURM_STEP_NUM_TASKS={0}, and its other tasks do "
      "not run this program. Start the ranks with `rankwise run -n {0}` or `srun --overlap`. To "
      "run "
      "alone, set RANK=0 and WORLD_SIZE=1.",
      launch.size));
}

std::optional<int> given_local_rank(std::optional<int> rank, std::optional<int> size) {
  if (const auto local_rank = env::local_rank()) return local_rank;
  const auto launch = LauncherInfo::find();
  if (!launch || !launch->fits(rank, size)) return std::nullopt;
  return launch->local_rank;
}

}  // namespace rankwise::bootstrap
