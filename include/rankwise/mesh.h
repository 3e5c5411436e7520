#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rankwise/group.h"
#include "rankwise/world.h"

namespace rankwise {

/// Named dimensions over a number of ranks. The last varies fastest, so its ranks are consecutive.
/// Letter case in a name does not matter, and any bad argument throws std::invalid_argument.
class RANKWISE_API MeshShape {
 public:
  struct Dimension {
    std::string name;
    int size = 1;  ///< One dimension may be given as -1, for whatever the others leave.
  };

  MeshShape(const std::vector<Dimension>& dimensions, int ranks);

  /// From "dp=4,pp=2", or from the signed form "2,-4", in which the positive number is pp and the
  /// negative one dp.
  MeshShape(std::string_view text, int ranks);

  const std::vector<Dimension>& dimensions() const { return dimensions_; }
  int ranks() const { return ranks_; }

  /// The place of a dimension among them.
  std::size_t index(std::string_view name) const;

  std::vector<int> coords_of(int rank) const;
  int rank_at(const std::vector<int>& coords) const;

  /// Such as "dp=4,pp=2".
  std::string describe() const;

 private:
  std::vector<Dimension> dimensions_;
  int ranks_;
};

/// A rank's place in a MeshShape over a group, and a subgroup along each dimension. Making one is
/// collective. Ranks whose shapes differ all get a MismatchError, and the group stays usable.
class RANKWISE_API Mesh {
 public:
  /// Ranks in the whole group, if there are any.
  struct Neighbours {
    std::optional<int> previous;
    std::optional<int> next;
  };

  /// The mesh of RANKWISE_MESH, which `rankwise run --mesh` sets, or else all ranks as "dp".
  explicit Mesh(const Group& group = default_group());
  explicit Mesh(std::string_view text, const Group& group = default_group());
  explicit Mesh(const MeshShape& shape, const Group& group = default_group());

  const MeshShape& shape() const { return shape_; }
  const std::vector<int>& coords() const { return coords_; }
  int coord(std::string_view name) const { return coords_[shape_.index(name)]; }
  int size(std::string_view name) const { return shape_.dimensions()[shape_.index(name)].size; }

  /// The ranks that differ from this one in that dimension alone. Their ranks are their coords.
  const Group& group(std::string_view name) const { return groups_[shape_.index(name)]; }

  /// With `wrap` the dimension is a ring.
  Neighbours neighbours(std::string_view name, bool wrap = false) const;

  /// Closes the dimensions' groups, as Group::close does.
  void close(bool drain = true) const;

 private:
  MeshShape shape_;
  std::vector<int> coords_;
  std::vector<Group> groups_;
};

}  // namespace rankwise
