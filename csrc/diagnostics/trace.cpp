// Histories in the Trace Event Format: a process for each rank, and a track for each group.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "rankwise/status.h"

namespace rankwise {
namespace {

using Time = std::chrono::system_clock::time_point;

/// The text must be UTF-8, as JSON is.
std::string json(std::string_view text) {
  std::string out = "\"";
  for (const char c : text) {
    const bool plain = static_cast<unsigned char>(c) >= ' ' && c != '"' && c != '\\';
    out += plain ? std::string(1, c) : fmt::format("\\u{:04x}", static_cast<unsigned char>(c));
  }
  return out + '"';
}

class Trace {
 public:
  explicit Trace(Time origin) : origin_(origin) {}

  void add(const RankStatus& rank) {
    constexpr std::array kStates = {"",           ", silent",  ", has left",
                                    ", was lost", ", joining", ", missing"};
    name(
        "process_name", rank.rank, 0,
        fmt::format("rank {} ({}, pid {}){}", rank.rank, rank.host, rank.pid, kStates[rank.state]));
    int track = 0;
    for (const GroupStatus& group : rank.groups) add(rank.rank, ++track, group);
  }

  std::string text() const {
    return fmt::format("{{\"displayTimeUnit\": \"ns\", \"traceEvents\": [\n{}\n]}}\n",
                       fmt::join(events_, ",\n"));
  }

 private:
  void name(std::string_view what, int rank, int track, std::string_view text) {
    events_.push_back(
        fmt::format(R"({{"ph": "M", "name": "{}", "pid": {}, "tid": {}, "args": {{"name": {}}}}})",
                    what, rank, track, json(text)));
  }

  void add(int rank, int track, const GroupStatus& group) {
    constexpr std::array kStates = {"running", "done", "failed"};
    name("thread_name", rank, track, group.id);
    double free_from = 0;
    for (const CallRecord& call : group.calls) {
      const double start = Seconds(call.start - origin_).count() * 1e6;
      const double length = call.duration.count() * 1e6;
      const std::string common = fmt::format(
          R"("name": {}, "cat": {}, "pid": {}, "tid": {}, "args": {{"number": {}, "state": "{}"}})",
          json(call.call), json(group.id), rank, track, call.number, kStates[call.state]);
      // The slices of a track must not overlap, as messages and calls on a GPU do.
      if (call.number != 0 && start >= free_from) {
        events_.push_back(fmt::format(R"({{"ph": "X", "ts": {:.3f}, "dur": {:.3f}, {}}})", start,
                                      length, common));
        free_from = start + length;
        continue;
      }
      const std::size_t id = events_.size();
      for (const auto& [phase, time] : {std::pair('b', start), std::pair('e', start + length)}) {
        events_.push_back(
            fmt::format(R"({{"ph": "{}", "ts": {:.3f}, "id2": {{"local": "{:#x}"}}, {}}})", phase,
                        time, id, common));
      }
    }
  }

  Time origin_;
  std::vector<std::string> events_;
};

}  // namespace

std::string to_trace(std::span<const RankStatus> ranks) {
  // Viewers keep times as doubles, which would round times that are counted from 1970.
  Time origin = Time::max();
  for (const RankStatus& rank : ranks) {
    for (const GroupStatus& group : rank.groups) {
      for (const CallRecord& call : group.calls) origin = std::min(origin, call.start);
    }
  }
  Trace trace(origin);
  for (const RankStatus& rank : ranks) trace.add(rank);
  return trace.text();
}

}  // namespace rankwise
