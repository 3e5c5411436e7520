#include "group/gpu/exit_status.h"

#include <fmt/format.h>

#include <cstdlib>
#include <mutex>
#include <optional>
#include <vector>

namespace rankwise::group {
namespace {

struct ExitCheck {
  /// It is never destroyed, because it is used during exit.
  static ExitCheck& get() {
    static auto* const check = new ExitCheck();
    return *check;
  }

  ForkGuard fork_guard;
  std::mutex mutex;
  std::vector<std::weak_ptr<GpuQueue>> groups;
  std::optional<Failure> failure;
};

void run_check(int status, void* /*unused*/) {
  ExitCheck& check = ExitCheck::get();
  if (status != 0 || check.fork_guard.forked()) return;
  std::unique_lock lock(check.mutex);
  const auto groups = check.groups;
  lock.unlock();
  for (const auto& each : groups) {
    if (const auto queue = each.lock()) note_unreported_failure(*queue);
  }
  lock.lock();
  if (!check.failure) return;
  fmt::print(stderr,
             "rankwise: the exit status is 1, because a GPU call failed and no error reached the "
             "program: {}\n",
             check.failure->message);
  lock.unlock();
  // Called from a handler, glibc's exit runs the remaining handlers and uses the new status.
  std::exit(EXIT_FAILURE);  // NOLINT(concurrency-mt-unsafe)
}

}  // namespace

void check_at_exit(std::weak_ptr<GpuQueue> queue) {
  ExitCheck& check = ExitCheck::get();
  [[maybe_unused]] static const int registered = on_exit(run_check, nullptr);
  const std::lock_guard lock(check.mutex);
  std::erase_if(check.groups, [](const auto& each) { return each.expired(); });
  check.groups.push_back(std::move(queue));
}

void note_unreported_failure(GpuQueue& queue) {
  const auto failure = queue.unreported_failure();
  if (!failure) return;
  ExitCheck& check = ExitCheck::get();
  const std::lock_guard lock(check.mutex);
  if (!check.failure) check.failure = failure;
}

}  // namespace rankwise::group
