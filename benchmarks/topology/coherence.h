#pragma once

// A model of a machine's caches, which sees every access of the code that is compiled with
// -fsanitize=thread: coherence.cpp takes the place of that sanitizer's library. Ranks are
// coroutines that take turns where they would yield, so the counts are the same in every run.

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

namespace coherence {

/// Only this memory is modelled.
void watch(std::span<const std::byte> memory);

/// Runs `body(rank)` for each rank. `caches` says which cache each one uses.
void run(const std::vector<int>& caches, const std::function<void(int)>& body);

/// How often the running rank has had to take a line from another cache, to read or to write it.
std::size_t crossings();

}  // namespace coherence
