#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace rankwise {

std::string_view trim(std::string_view text);

/// Trims the text and makes it lower case, for comparing a name that a user typed.
std::string fold(std::string_view text);

/// The number that all of `text` spells, if there is one.
template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

/// Returns "rank 3", or "ranks 0-2, 4, 5". The ranks must ascend.
std::string format_ranks(std::span<const int> ranks);

/// Computes 64-bit FNV-1a, which is not secure against an attacker. It is the checksum of
/// FileStore's files, so it must not change.
std::uint64_t fingerprint(std::string_view bytes);

}  // namespace rankwise
