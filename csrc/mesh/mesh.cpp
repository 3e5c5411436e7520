#include "rankwise/mesh.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/environment.h"
#include "base/text.h"
#include "rankwise/error.h"

namespace rankwise {
namespace {

MeshShape launched_shape(int ranks) {
  try {
    return {env::mesh().value_or("dp=-1"), ranks};
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(fmt::format("RANKWISE_MESH: {}", error.what()));
  }
}

/// Making a mesh is collective, so the other ranks are told if this one's shape is refused.
template <class Make>
MeshShape shape_or_refuse(const Group& group, Make make) {
  try {
    return make();
  } catch (const std::invalid_argument& error) {
    group.refuse(error.what());
    throw;
  }
}

/// Different shapes could still split without an error, into groups that nobody meant.
void require_agreement(const MeshShape& shape, const Group& group) {
  const std::vector<std::string> texts = group.all_gather_object(shape.describe());
  std::map<std::string, std::vector<int>> ranks_by_text;
  for (int rank = 0; rank < group.size(); ++rank) {
    ranks_by_text[texts[rank]].push_back(group.global_ranks()[rank]);
  }
  if (ranks_by_text.size() == 1) return;

  const auto fewer = [&](const auto& a, const auto& b) {
    return ranks_by_text[a].size() < ranks_by_text[b].size();
  };
  const std::string& common = *std::ranges::max_element(texts, fewer);
  std::string message = fmt::format("the mesh over group \"{}\" differs between ranks", group.id());
  std::vector<int> odd;
  for (auto& [text, ranks] : ranks_by_text) {
    std::ranges::sort(ranks);
    message += fmt::format("\n  {}: {}", format_ranks(ranks), text);
    if (text != common) odd.insert(odd.end(), ranks.begin(), ranks.end());
  }
  std::ranges::sort(odd);
  throw MismatchError(message + "\nEvery rank must give the same dimensions in the same order.",
                      odd);
}

}  // namespace

Mesh::Mesh(const Group& group)
    : Mesh(shape_or_refuse(group, [&] { return launched_shape(group.size()); }), group) {}

Mesh::Mesh(std::string_view text, const Group& group)
    : Mesh(shape_or_refuse(group, [&] { return MeshShape(text, group.size()); }), group) {}

Mesh::Mesh(const MeshShape& shape, const Group& group)
    : shape_(shape_or_refuse(group, [&] { return MeshShape(shape.dimensions(), group.size()); })),
      coords_(shape_.coords_of(group.rank())) {
  require_agreement(shape_, group);
  for (std::size_t i = 0; i < coords_.size(); ++i) {
    std::vector<int> start = coords_;
    start[i] = 0;
    if (auto line = group.split(shape_.rank_at(start))) groups_.push_back(std::move(*line));
  }
}

Mesh::Neighbours Mesh::neighbours(std::string_view name, bool wrap) const {
  const std::size_t index = shape_.index(name);
  const int size = shape_.dimensions()[index].size;
  const auto beside = [&](int step) -> std::optional<int> {
    std::vector<int> coords = coords_;
    int& coord = coords[index] += step;
    if (!wrap && (coord < 0 || coord == size)) return std::nullopt;
    coord = (coord + size) % size;
    return shape_.rank_at(coords);
  };
  return {beside(-1), beside(1)};
}

void Mesh::close(bool drain) const {
  for (const Group& group : groups_) group.close(drain);
}

}  // namespace rankwise
