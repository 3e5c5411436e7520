// What a call leaves with the program: a Work, and the parts that it has received.

#include <utility>

#include "c_api/boundary.h"

using rankwise::c_api::required;
using rankwise::c_api::status_of;
using rankwise::c_api::timeout_of;

void* rw_parts::allocate(int index, std::size_t bytes) {
  const auto at = static_cast<std::size_t>(index);
  if (!has_callers_rooms) {
    if (rooms.size() <= at) rooms.resize(at + 1);
    rooms[at] = {owned.emplace_back(bytes).data(), bytes};
  } else if (at >= rooms.size()) {
    throw rankwise::MismatchError("which has no room for it");
  } else if (rooms[at].size() != bytes) {
    throw rankwise::MismatchError(fmt::format("whose room for it has {}", rooms[at].size()));
  }
  return rooms[at].data();
}

void rw_parts::reset() {
  if (has_callers_rooms) return;
  rooms.clear();
  owned_before = std::exchange(owned, {});
}

rw_status rw_parts_create(rw_parts** parts) {
  return status_of([&] {
    rw_parts*& made = required(parts, "parts");
    made = new rw_parts;
  });
}

rw_status rw_parts_create_in(void* const* rooms, const size_t* bytes, int count, rw_parts** parts) {
  return status_of([&] {
    rw_parts*& result = required(parts, "parts");
    auto made = std::make_unique<rw_parts>();
    made->has_callers_rooms = true;
    for (int i = 0; i < count; ++i) {
      auto* const room = static_cast<char*>((&required(rooms, "rooms"))[i]);
      const std::size_t size = (&required(bytes, "bytes"))[i];
      if (size > 0) required(room, "a room");
      made->rooms.emplace_back(room, size);
    }
    result = made.release();
  });
}

void* rw_parts_get(const rw_parts* parts, int index, size_t* bytes) {
  const bool exists = parts != nullptr && index >= 0 && index < std::ssize(parts->rooms);
  const std::span<char> part = exists ? parts->rooms[index] : std::span<char>{};
  if (bytes != nullptr) *bytes = part.size();
  return part.data();
}

void rw_parts_free(rw_parts* parts) { delete parts; }

rw_status rw_wait(rw_work* work, double timeout, int* sender) {
  return status_of([&] {
    const int from = required(work, "work").work.wait(timeout_of(timeout));
    if (sender != nullptr) *sender = from >= 0 ? from : RW_NO_PEER;
  });
}

rw_status rw_wait_any(rw_work* const* works, int count, double timeout, int* index) {
  return status_of([&] {
    int& found = required(index, "index");
    std::vector<rankwise::Work> given;
    std::vector<int> places;
    for (int i = 0; i < count; ++i) {
      if ((&required(works, "works"))[i] == nullptr) continue;
      given.push_back(works[i]->work);
      places.push_back(i);
    }
    found = places[rankwise::wait_any(given, timeout_of(timeout))];
  });
}

int rw_done(const rw_work* work) { return work == nullptr || work->work.done() ? 1 : 0; }

rw_status rw_cancel(rw_work* work, int* cancelled) {
  return status_of([&] {
    const bool withdrawn = required(work, "work").work.cancel();
    if (cancelled != nullptr) *cancelled = withdrawn ? 1 : 0;
  });
}

void rw_work_free(rw_work* work) { delete work; }
