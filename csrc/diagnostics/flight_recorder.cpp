#include "diagnostics/flight_recorder.h"

#include <algorithm>

namespace rankwise::diagnostics {
namespace {

/// A message's entry holds its tag, its count, its dtype, and its peer together with these flags.
enum Flag : std::uint8_t { kSends = 1, kObject = 2, kGpu = 4 };

bool has_ended(std::uint64_t state) {
  return state == CallRecord::Done || state == CallRecord::Failed;
}

std::uint64_t part_bytes(const backends::Signature& call) {
  using enum OpKind;
  const auto kind = static_cast<OpKind>(call.kind);
  return kind <= AllToAll || kind == Scan || kind == ExclusiveScan ? call.count * call.dtype.size()
                                                                   : 0;
}

}  // namespace

std::uint64_t FlightRecorder::Ring::Slot::state(std::uint64_t of) const {
  const std::uint64_t word = outcome.load(std::memory_order_acquire);
  return word / 4 == of ? word % 4 : std::uint64_t{CallRecord::Running};
}

bool FlightRecorder::Ring::is_busy(std::uint64_t id) const {
  const std::uint64_t held = at(id).id.load(std::memory_order_relaxed);
  return held != 0 && !has_ended(at(id).state(held));
}

std::vector<FlightRecorder::Entry> FlightRecorder::Ring::read() const {
  std::vector<Entry> entries;
  for (const Slot& slot : *slots_) {
    Entry entry{};
    entry.id = slot.id.load(std::memory_order_acquire);
    entry.state = slot.state(entry.id);
    std::ranges::copy(slot.words, entry.words.begin());
    entry.start = slot.start;
    entry.end = slot.end;
    if (entry.id != 0 && slot.id == entry.id) entries.push_back(entry);
  }
  std::ranges::sort(entries, {}, &Entry::id);
  return entries;
}

std::uint64_t FlightRecorder::begin_message(bool sends, const backends::Envelope& about, int peer,
                                            std::uint64_t when) {
  // A message that hangs is not overwritten, however many later ones finish.
  constexpr int kMostSkipped = 16;
  ++last_message_;
  for (int left = kMostSkipped; left > 0 && messages_.is_busy(last_message_); --left) {
    ++last_message_;
  }
  const std::uint64_t flags =
      (sends ? kSends : 0) | (about.object ? kObject : 0) | (about.gpu ? kGpu : 0);
  messages_.begin(last_message_,
                  Words{static_cast<std::uint64_t>(about.tag), about.count,
                        std::bit_cast<std::uint64_t>(about.dtype),
                        static_cast<std::uint64_t>(peer) << 32 | flags},
                  when);
  return last_message_;
}

void FlightRecorder::await_message(std::uint64_t entry) {
  if (messages_.is_busy(entry)) messages_.end(entry, kAwaited, 0);
}

Activity FlightRecorder::activity() const {
  const std::array rings = {collectives_.read(), messages_.read()};
  const TickScale scale;
  const auto age = [&](std::uint64_t when) { return scale.between(when, scale.now()).count(); };
  double window = 1;
  for (const std::vector<Entry>& ring : rings) {
    if (ring.empty() || ring.back().id <= kCapacity) continue;
    window = std::min(window, std::max(age(ring.front().start), 1e-6));
  }

  Activity sums;
  std::vector<std::pair<double, double>> in_calls;  // Each is the age of an end and of its start.
  for (const std::vector<Entry>& ring : rings) {
    const bool is_collective = &ring == &rings.front();
    for (const Entry& entry : ring) {
      const bool ended = has_ended(entry.state);
      const double end = ended ? age(entry.end) : 0;
      if (end >= window || (!ended && !is_collective && entry.state != kAwaited)) continue;
      in_calls.emplace_back(end, std::min(age(entry.start), window));
      if (!ended) continue;
      const auto [tag, count, dtype, rest] = entry.words;
      ++sums.calls_per_second;
      sums.bytes_per_second += static_cast<double>(
          is_collective ? part_bytes(std::bit_cast<backends::Signature>(entry.words))
          : count < backends::Envelope::kProbe ? count * std::bit_cast<DType>(dtype).size()
                                               : 0);
    }
  }
  std::ranges::sort(in_calls);
  for (double covered = 0; const auto& [end, start] : in_calls) {
    sums.share_in_calls += std::max(start - std::max(end, covered), 0.0);
    covered = std::max(covered, start);
  }
  return {sums.calls_per_second / window, sums.bytes_per_second / window,
          sums.share_in_calls / window};
}

std::vector<CallRecord> FlightRecorder::read(std::span<const int> global_ranks, bool brief) const {
  const std::array rings = {collectives_.read(), messages_.read()};
  const TickScale scale;
  std::vector<CallRecord> records;
  for (const std::vector<Entry>& ring : rings) {
    for (const Entry& entry : ring) {
      const bool ended = has_ended(entry.state);
      if (brief && ended && &entry != &ring.back()) continue;
      CallRecord& record = records.emplace_back();
      record.state = ended ? static_cast<CallRecord::State>(entry.state) : CallRecord::Running;
      record.start = scale.time(entry.start);
      record.duration = scale.between(entry.start, ended ? entry.end : scale.now());
      if (&ring == &rings.front()) {
        record.number = entry.id;
        record.call = std::bit_cast<backends::Signature>(entry.words).describe();
        record.awaited = true;
      } else {
        const auto [tag, count, dtype, rest] = entry.words;
        const auto peer = static_cast<int>(rest >> 32);
        record.call = backends::describe((rest & kSends) != 0,
                                         {.tag = static_cast<std::int64_t>(tag),
                                          .count = count,
                                          .dtype = std::bit_cast<DType>(dtype),
                                          .object = (rest & kObject) != 0,
                                          .gpu = (rest & kGpu) != 0},
                                         peer);
        record.awaited = entry.state != CallRecord::Running;
        if (peer != kAnySource) record.peer = global_ranks[peer];
      }
    }
  }
  std::ranges::stable_sort(records, {}, &CallRecord::start);
  return records;
}

}  // namespace rankwise::diagnostics
