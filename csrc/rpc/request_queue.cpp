#include "rpc/request_queue.h"

namespace rankwise::rpc {
namespace {

constexpr int kMostIdleTakers = 16;

}  // namespace

void RequestQueue::add(detail::IncomingCall request) {
  std::unique_lock lock(mutex_);
  if (closed_) return;
  stages_[request.depth].waiting.push_back(std::move(request));
  lock.unlock();
  changed_.notify_one();
}

RequestQueue::Level* RequestQueue::ready() {
  for (auto& [depth, level] : stages_) {
    if (!level.waiting.empty() && level.running < most_running_) return &level;
  }
  return nullptr;
}

std::optional<detail::IncomingCall> RequestQueue::take() {
  std::unique_lock lock(mutex_);
  if (takers_ == kMostIdleTakers) return std::nullopt;
  ++takers_;
  changed_.wait(lock, [this] { return closed_ || ready() != nullptr; });
  --takers_;
  if (closed_) return std::nullopt;
  Level& level = *ready();
  detail::IncomingCall request = std::move(level.waiting.front());
  level.waiting.pop_front();
  if (!request.ended) ++level.running;
  request.last_taker = takers_ == 0;
  return request;
}

void RequestQueue::answered(int depth) {
  const std::lock_guard lock(mutex_);
  Level& level = stages_[depth];
  if (level.running-- == most_running_ && !level.waiting.empty()) changed_.notify_all();
}

void RequestQueue::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  stages_.clear();
  changed_.notify_all();
}

}  // namespace rankwise::rpc
