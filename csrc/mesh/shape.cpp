#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <sstream>
#include <stdexcept>

#include "base/environment.h"
#include "base/text.h"
#include "rankwise/mesh.h"

namespace rankwise {
namespace {

using Dimension = MeshShape::Dimension;
using Dimensions = std::vector<Dimension>;

constexpr int kRest = -1;
constexpr std::size_t kMaxDimensions = 32;

std::string text_of(const Dimensions& dimensions) {
  std::string text;
  for (const auto& [name, size] : dimensions) {
    text += fmt::format("{}{}={}", text.empty() ? "" : ",", name, size);
  }
  return text;
}

[[noreturn]] void refuse(std::string_view text, std::string_view problem) {
  throw std::invalid_argument(fmt::format("the mesh \"{}\" {}", text, problem));
}

bool has(const Dimensions& dimensions, std::string_view name) {
  return std::ranges::find(dimensions, name, &Dimension::name) != dimensions.end();
}

Dimensions parse(std::string_view text) {
  Dimensions named;
  Dimensions by_sign;
  std::istringstream parts{std::string(text)};
  for (std::string part; std::getline(parts, part, ',');) {
    if (trim(part).empty()) continue;
    const std::size_t equals = part.find('=');
    std::string_view digits = trim(std::string_view(part).substr(equals + 1));  // npos + 1 is 0.
    if (digits.starts_with('+')) digits.remove_prefix(1);
    const int size = parse_number<int>(digits).value_or(0);
    if (size == 0 || size < -env::kMaxWorldSize) {
      refuse(text, fmt::format("has \"{}\" where a size belongs. Write it like dp=4,pp=2, or in "
                               "the signed form 2,-4.",
                               trim(part)));
    }
    if (equals != std::string::npos) {
      named.push_back({part.substr(0, equals), size});
      continue;
    }
    const char* name = size > 0 ? "pp" : "dp";
    if (has(by_sign, name)) {
      refuse(text, fmt::format("gives {} twice: without a name, a positive size is pp and a "
                               "negative one dp. Or name them, as in dp=4,pp=2.",
                               name));
    }
    by_sign.push_back({name, std::abs(size)});
  }
  if (by_sign.empty()) return named;
  if (!named.empty()) refuse(text, "has sizes with a name and without one; name them all");
  for (const char* name : {"dp", "pp"}) {
    if (!has(by_sign, name)) by_sign.push_back({name, 1});
  }
  return by_sign;
}

bool is_name(std::string_view name) {
  const auto fits = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c >= 0x80; };
  return !name.empty() && std::ranges::all_of(name, fits);
}

}  // namespace

MeshShape::MeshShape(std::string_view text, int ranks) : MeshShape(parse(text), ranks) {}

MeshShape::MeshShape(const Dimensions& dimensions, int ranks) : ranks_(ranks) {
  const std::string text = text_of(dimensions);
  if (dimensions.empty() || dimensions.size() > kMaxDimensions) {
    refuse(text, fmt::format("must have from 1 to {} dimensions", kMaxDimensions));
  }
  double places = 1;  // It cannot overflow, and is exact wherever it could equal `ranks`.
  for (const auto& [typed, size] : dimensions) {
    const std::string name = fold(typed);
    if (!is_name(name)) {
      refuse(text, fmt::format("has the name \"{}\"; use letters, digits and _", typed));
    }
    if (has(dimensions_, name)) refuse(text, fmt::format("names {} twice", name));
    if (size < 1 && size != kRest) {
      refuse(text, "has a size under 1 that is not -1, which stands for the remaining ranks");
    }
    dimensions_.push_back({name, size});
    places *= std::abs(size);
  }
  const auto open = std::ranges::count(dimensions_, kRest, &Dimension::size);
  if (open > 1) refuse(text, "has -1 twice; only one size can follow from the others");
  const bool divides = ranks >= places && ranks % static_cast<int>(places) == 0;
  if (open == 1 ? !divides : places != ranks) {
    refuse(describe(),
           fmt::format("needs {}{:.0f} rank{}, and there {} {}", open == 1 ? "a multiple of " : "",
                       places, places == 1 ? "" : "s", ranks == 1 ? "is" : "are", ranks));
  }
  for (Dimension& each : dimensions_) {
    if (each.size == kRest) each.size = ranks / static_cast<int>(places);
  }
}

std::size_t MeshShape::index(std::string_view name) const {
  const auto found = std::ranges::find(dimensions_, fold(name), &Dimension::name);
  if (found == dimensions_.end()) refuse(describe(), fmt::format("has no dimension \"{}\"", name));
  return found - dimensions_.begin();
}

std::vector<int> MeshShape::coords_of(int rank) const {
  if (rank < 0 || rank >= ranks_) refuse(describe(), fmt::format("has no rank {}", rank));
  std::vector<int> coords(dimensions_.size());
  for (std::size_t i = coords.size(); i-- > 0;) {
    coords[i] = rank % dimensions_[i].size;
    rank /= dimensions_[i].size;
  }
  return coords;
}

int MeshShape::rank_at(const std::vector<int>& coords) const {
  const auto inside = [](int coord, const Dimension& in) { return coord >= 0 && coord < in.size; };
  if (!std::ranges::equal(coords, dimensions_, inside)) {
    refuse(describe(), fmt::format("has no place ({})", fmt::join(coords, ", ")));
  }
  int rank = 0;
  for (std::size_t i = 0; i < coords.size(); ++i) rank = rank * dimensions_[i].size + coords[i];
  return rank;
}

std::string MeshShape::describe() const { return text_of(dimensions_); }

}  // namespace rankwise
