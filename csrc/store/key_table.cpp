#include "store/key_table.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <stdexcept>

#include "base/text.h"

namespace rankwise::store {

const std::string* KeyTable::find(const std::string& key) const {
  const auto found = values_.find(key);
  return found == values_.end() ? nullptr : &found->second;
}

bool KeyTable::has_all(const Store::Strings& keys) const {
  return std::ranges::all_of(keys, [this](const auto& key) { return values_.contains(key); });
}

Store::Strings KeyTable::apply(const KeyRequest& request) {
  const auto& [verb, keys, values] = request;
  switch (verb) {
    case KeyRequest::Set:
      for (std::size_t i = 0; i < keys.size(); ++i) values_[keys[i]] = std::string(values[i]);
      break;
    case KeyRequest::Wait:
      break;
    case KeyRequest::Get:
      return get(keys);
    case KeyRequest::Add:
      return {add(keys[0], values[0])};
    case KeyRequest::CompareSet: {
      const std::string* found = find(keys[0]);
      std::string current = found != nullptr ? *found : std::string();
      if (current != values[0]) return {std::move(current)};
      return {values_[keys[0]] = std::string(values[1])};
    }
    case KeyRequest::Check:
      return {has_all(keys) ? "1" : "0"};
    case KeyRequest::Delete:
      return {std::to_string(values_.erase(keys[0]))};
    case KeyRequest::Count:
      return {std::to_string(values_.size())};
  }
  return {};
}

Store::Strings KeyTable::get(const Store::Strings& keys) const {
  std::size_t total = 0;
  for (const std::string& key : keys) total += call_bytes(values_.at(key));
  check_call_size(total);
  Store::Strings values;
  for (const std::string& key : keys) values.push_back(values_.at(key));
  return values;
}

std::string KeyTable::add(const std::string& key, std::string_view amount) {
  const std::string* text = find(key);
  const auto current = parse_number<std::int64_t>(text != nullptr ? trim(*text) : "0");
  const auto step = parse_number<std::int64_t>(amount);
  if (!current || !step) {
    throw std::invalid_argument(
        fmt::format("cannot add to key \"{}\": its value is not a 64-bit integer", key));
  }
  std::int64_t sum = 0;
  if (__builtin_add_overflow(*current, *step, &sum)) {
    throw std::invalid_argument(fmt::format(
        "cannot add {} to key \"{}\": {} would overflow 64 bits", *step, key, *current));
  }
  return values_[key] = std::to_string(sum);
}

Failure KeyTable::timed_out(const Store::Strings& keys) const {
  constexpr std::size_t kShown = 10;
  std::vector<std::string_view> missing;
  for (const std::string& key : keys) {
    if (!values_.contains(key)) missing.emplace_back(key);
  }
  const std::size_t hidden = missing.size() - std::min(missing.size(), kShown);
  missing.resize(missing.size() - hidden);
  return {
      Failure::Timeout,
      fmt::format("timed out waiting for the store to have \"{}\"{}", fmt::join(missing, "\", \""),
                  hidden > 0 ? fmt::format(" and {} more keys", hidden) : "")};
}

}  // namespace rankwise::store
