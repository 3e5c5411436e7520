#pragma once

// The encoding of everything that is not a collective's payload: numbers are little-endian, and a
// string or list is a 64-bit length followed by its contents.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

#include "rankwise/error.h"
#include "rankwise/runtime.h"

/// Lists the members of a struct that Writer and Reader encode, in order.
#define RANKWISE_FIELDS(...)                      \
  auto fields() { return std::tie(__VA_ARGS__); } \
  auto fields() const { return std::tie(__VA_ARGS__); }

namespace rankwise {

static_assert(std::endian::native == std::endian::little);

class Writer {
 public:
  template <class... Values>
  Writer& put(const Values&... values) {
    (put_one(values), ...);
    return *this;
  }

  std::string take() { return std::move(bytes_); }

 private:
  void put_text(std::string_view text) {
    put_one(std::uint64_t{text.size()});
    bytes_.append(text);
  }

  template <class T>
  void put_one(const T& value) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else if constexpr (std::is_convertible_v<T, std::string_view>) {
      put_text(value);
    } else if constexpr (requires { value.has_value(); }) {
      put_one(value.has_value());
      if (value) put_one(*value);
    } else if constexpr (std::is_same_v<T, Seconds>) {
      put_one(value.count());
    } else if constexpr (requires { value.fields(); }) {
      std::apply([this](const auto&... fields) { this->put(fields...); }, value.fields());
    } else if constexpr (requires { value.write(*this); }) {
      value.write(*this);
    } else {
      put_one(std::uint64_t{value.size()});
      for (const auto& item : value) put_one(item);
    }
  }

  std::string bytes_;
};

template <class... Values>
std::string encode(const Values&... values) {
  return Writer().put(values...).take();
}

/// It throws Error rather than read past the end, and never allocates more than the bytes that it
/// has.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <class T>
  T get() {
    if constexpr (std::is_same_v<T, bool>) {
      return get<std::uint8_t>() != 0;
    } else if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      T value;
      std::memcpy(&value, take(sizeof value).data(), sizeof value);
      return value;
    } else if constexpr (std::is_convertible_v<T, std::string_view>) {
      return T(take(get<std::uint64_t>()));
    } else if constexpr (requires(T maybe) { maybe.has_value(); }) {
      return get<bool>() ? T(get<typename T::value_type>()) : std::nullopt;
    } else if constexpr (requires { T::read(*this); }) {
      return T::read(*this);
    } else if constexpr (std::is_same_v<T, Seconds>) {
      return Seconds{get<double>()};
    } else if constexpr (requires(T value) { value.fields(); }) {
      T value{};
      std::apply([this](auto&... fields) { this->read(fields...); }, value.fields());
      return value;
    } else {
      T items;
      for (auto left = get<std::uint64_t>(); left > 0; --left) {
        items.push_back(get<typename T::value_type>());
      }
      return items;
    }
  }

  template <class... Values>
  void read(Values&... values) {
    ((values = get<Values>()), ...);
  }

  std::string_view rest() const { return rest_; }

 private:
  std::string_view take(std::size_t size) {
    if (size > rest_.size()) throw Error("received a malformed message");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::string_view rest_;
};

template <class T>
T decode(std::string_view bytes) {
  return Reader(bytes).get<T>();
}

}  // namespace rankwise
