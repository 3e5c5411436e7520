#include "gil.h"

#include <cxxabi.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <vector>

namespace rankwise::python {
namespace {

using KeptObjects = std::vector<std::pair<std::shared_ptr<void>, std::function<bool()>>>;

/// It is never destroyed, because its objects cannot be released after the interpreter has ended.
KeptObjects& kept_objects() {
  static auto* const kept = new KeptObjects();
  return *kept;
}

}  // namespace

WithoutGil::~WithoutGil() {
  try {
    PyEval_RestoreThread(state_);
  } catch (const abi::__forced_unwind&) {
    for (;;) pause();
  }
}

void keep_while(std::shared_ptr<void> owner, std::function<bool()> in_use) {
  kept_objects().emplace_back(std::move(owner), std::move(in_use));
}

void release_unused() {
  // A long list is scanned less often, so that a call checks 16 entries on average.
  static std::size_t calls_since_scan = 0;
  KeptObjects& kept = kept_objects();
  if (++calls_since_scan * 16 < kept.size()) return;
  calls_since_scan = 0;
  const auto unused =
      std::partition(kept.begin(), kept.end(), [](auto& it) { return it.second(); });
  // Releasing an object can run Python code that comes back here, so the list is updated first.
  const KeptObjects released(std::make_move_iterator(unused), std::make_move_iterator(kept.end()));
  kept.erase(unused, kept.end());
}

void run_signal_handlers() {
  // Handlers run on the main thread only, and no other thread should queue for the GIL.
  if (syscall(SYS_gettid) != getpid() || Py_IsInitialized() == 0) return;

  // A busy thread may keep the GIL for milliseconds, which a transfer cannot pay at every stall.
  static std::chrono::steady_clock::time_point next;
  const auto now = std::chrono::steady_clock::now();
  if (now < next) return;
  next = now + std::chrono::milliseconds(20);

  const py::gil_scoped_acquire held;
  if (PyErr_CheckSignals() != 0) throw Interrupt{};
}

}  // namespace rankwise::python
