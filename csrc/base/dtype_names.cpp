#include "base/dtype_names.h"

#include <pthread.h>

#include <bit>
#include <map>
#include <mutex>

#include "base/serialize.h"

namespace rankwise::dtype_names {
namespace {

/// A program may make a new string dtype for each call, so the table starts afresh when it is full.
constexpr std::size_t kMostNames = 256;
constexpr std::size_t kLongestName = 400;

struct NameTable {
  std::mutex mutex;
  std::map<std::uint64_t, std::string> names;
};

/// It is never destroyed, because a library thread may describe a call while the process exits.
NameTable& name_table() {
  static NameTable* const table = [] {
    const auto unlock = [] { name_table().mutex.unlock(); };
    pthread_atfork([] { name_table().mutex.lock(); }, unlock, unlock);
    return new NameTable;
  }();
  return *table;
}

}  // namespace

void add(DType dtype, std::string_view name) {
  auto& [mutex, names] = name_table();
  const auto key = std::bit_cast<std::uint64_t>(dtype);
  const std::lock_guard lock(mutex);
  if (names.contains(key)) return;
  if (names.size() >= kMostNames) names.clear();
  // A cut at a space leaves every character whole.
  names[key] = name.size() <= kLongestName
                   ? std::string(name)
                   : std::string(name.substr(0, name.rfind(' ', kLongestName) + 1)) + "...";
}

std::optional<std::string> find(DType dtype) {
  auto& [mutex, names] = name_table();
  const std::lock_guard lock(mutex);
  const auto found = names.find(std::bit_cast<std::uint64_t>(dtype));
  return found != names.end() ? std::optional(found->second) : std::nullopt;
}

bool is_unknown(DType dtype) { return dtype.code() == DType::Opaque && !find(dtype); }

std::string encode_all() {
  auto& [mutex, names] = name_table();
  Writer out;
  const std::lock_guard lock(mutex);
  for (const auto& [key, name] : names) out.put(key, name);
  return out.take();
}

void add_encoded(std::string_view table, std::span<const DType> wanted) {
  for (Reader in(table); !in.rest().empty();) {
    const auto dtype = std::bit_cast<DType>(in.get<std::uint64_t>());
    const auto name = in.get<std::string_view>();
    if (std::ranges::count(wanted, dtype) > 0) add(dtype, name);
  }
}

}  // namespace rankwise::dtype_names
