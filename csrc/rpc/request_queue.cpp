#include "rpc/request_queue.h"

namespace rankwise::rpc {
namespace {

constexpr int kMostIdleTakers = 16;

}  // namespace

void Inbox::add(detail::Request request) {
  std::unique_lock lock(mutex_);
  if (closed_) return;
  levels_[request.depth].waiting.push_back(std::move(request));
  lock.unlock();
  changed_.notify_one();
}

Inbox::Level* Inbox::ready() {
  for (auto& [depth, level] : levels_) {
    if (!level.waiting.empty() && level.running < most_running_) return &level;
  }
  return nullptr;
}

std::optional<detail::Request> Inbox::take() {
  std::unique_lock lock(mutex_);
  if (takers_ == kMostIdleTakers) return std::nullopt;
  ++takers_;
  changed_.wait(lock, [this] { return closed_ || ready() != nullptr; });
  --takers_;
  if (closed_) return std::nullopt;
  Level& level = *ready();
  detail::Request request = std::move(level.waiting.front());
  level.waiting.pop_front();
  if (!request.ended) ++level.running;
  request.last_taker = takers_ == 0;
  return request;
}

void Inbox::answered(int depth) {
  const std::lock_guard lock(mutex_);
  Level& level = levels_[depth];
  if (level.running-- == most_running_ && !level.waiting.empty()) changed_.notify_all();
}

void Inbox::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  levels_.clear();
  changed_.notify_all();
}

}  // namespace rankwise::rpc
