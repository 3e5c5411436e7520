// What the library does to its process: forks, signals and interruptible waits.

#include "base/process.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <limits>

#include "base/deadline.h"
#include "support.h"

namespace rankwise::test {
namespace {

bool is_open(int fd) { return fcntl(fd, F_GETFD) >= 0; }

/// Whether `check` returns true in a forked child.
bool holds_in_child(const std::function<bool()>& check) {
  const pid_t child = fork();
  if (child == 0) _exit(check() ? 0 : 1);
  int status = -1;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

TEST(Fork, TheChildLosesOurDescriptorsAndTheParentKeepsThem) {
  const Fd fd(open("/dev/null", O_RDONLY));
  ASSERT_TRUE(fd);
  EXPECT_TRUE(holds_in_child([&] { return !is_open(fd.get()); }));
  EXPECT_TRUE(is_open(fd.get()));
}

TEST(Fork, AnInheritedFdDoesNotCloseWhatReusesItsNumber) {
  Fd fd(open("/dev/null", O_RDONLY));
  ASSERT_TRUE(fd);
  EXPECT_TRUE(holds_in_child([&] {
    const int reused = dup2(STDERR_FILENO, fd.get());
    fd = {};
    return is_open(reused);
  }));
}

TEST(Fork, TheChildNeitherUsesNorDestroysTheParentsObjects) {
  const ForkGuard origin;
  const Process parent = Process::self();
  const auto witness = std::make_shared<int>();
  auto owner = make_fork_safe<std::shared_ptr<int>>(witness);
  EXPECT_TRUE(holds_in_child([&] {
    owner.reset();
    return witness.use_count() == 2 && Process::self() != parent && !ForkGuard().forked() &&
           fails<Error>([&] { origin.require_same_process("group"); }, {"group", "forked child"});
  }));
  owner.reset();
  EXPECT_EQ(witness.use_count(), 1);
  EXPECT_FALSE(origin.forked());
}

bool is_blocked(int signal) {
  sigset_t mask;
  pthread_sigmask(SIG_BLOCK, nullptr, &mask);
  return sigismember(&mask, signal) == 1;
}

TEST(Thread, BlocksSignalsForItselfAlone) {
  const bool before = is_blocked(SIGINT);
  start_thread("test", [] {
    EXPECT_TRUE(is_blocked(SIGINT));
    EXPECT_TRUE(is_blocked(SIGPIPE));
    EXPECT_FALSE(is_blocked(SIGSEGV));
  }).join();
  EXPECT_EQ(is_blocked(SIGINT), before);
}

TEST(Deadline, TakesZeroAndInfinityButNothingElseUnusual) {
  using Limits = std::numeric_limits<double>;
  EXPECT_TRUE(Deadline(Seconds{0}).passed());
  const Deadline never(checked_timeout(Seconds{Limits::infinity()}));
  EXPECT_FALSE(never.passed());
  EXPECT_TRUE(never.slice() == kWaitSlice);
  EXPECT_THROW(checked_timeout(Seconds{-1}), std::invalid_argument);
  EXPECT_THROW(checked_timeout(Seconds{Limits::quiet_NaN()}), std::invalid_argument);
}

TEST(Deadline, AnInterruptEndsAWaitUnlessItIsReentrant) {
  const auto never = [] { return false; };
  std::mutex mutex;
  std::condition_variable changed;
  std::unique_lock lock(mutex);
  set_interrupt_check([] { throw std::domain_error("Ctrl-C"); });
  EXPECT_THROW(poll_until(Deadline(kPatience), never), std::domain_error);
  EXPECT_THROW(wait_on(changed, lock, Deadline(kPatience), never), std::domain_error);
  {
    const NoInterruptScope no_interrupts;
    EXPECT_FALSE(poll_until(Deadline(kMoment), never));
  }
  set_interrupt_check(nullptr);
}

}  // namespace
}  // namespace rankwise::test
