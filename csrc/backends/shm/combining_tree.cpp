// Shapes the tree by where the ranks run.
#include "backends/shm/combining_tree.h"

#include <algorithm>
#include <map>

namespace rankwise::backends::shm {

using detail::Locality;

class CombiningTree::Builder {
 public:
  Builder(CombiningTree& tree, int rank) : tree_(tree), rank_(rank) {}

  /// It goes from the caches up to the whole host. A domain gets nodes of its own only if its
  /// parent would otherwise have too many children, since each level adds to a step's time.
  void build(std::span<const Locality> localities) {
    Domains domains;
    for (int rank = 0; rank < std::ssize(localities); ++rank) {
      domains[cut(localities[rank], Locality::Core)].push_back({rank, rank == rank_});
    }
    for (auto& [cache, ranks] : domains) ranks = {join_all(std::move(ranks))};
    for (int level = Locality::Cache; level >= Locality::Package; --level) {
      std::map<Locality, std::size_t> widths;
      for (const auto& [domain, parts] : domains) widths[cut(domain, level)] += parts.size();
      Domains wider;
      for (auto& [domain, parts] : domains) {
        if (widths[cut(domain, level)] > kFanIn) parts = {join_all(std::move(parts))};
        std::ranges::copy(parts, std::back_inserter(wider[cut(domain, level)]));
      }
      domains = std::move(wider);
    }
    join_all(std::move(domains.begin()->second));
  }

 private:
  struct Subtree {
    int first_rank;
    bool has_this_rank;
  };
  using Domains = std::map<Locality, std::vector<Subtree>>;

  /// Forgets the domains from that level down.
  static Locality cut(Locality locality, int level) {
    std::fill(locality.domains.begin() + level, locality.domains.end(), -1);
    return locality;
  }

  Subtree join(std::span<const Subtree> children) {
    if (children.size() == 1) return children.front();
    Ancestor made{next_node_++, {}};
    int seated = 0;
    for (const Subtree& child : children) {
      made.children.push_back(child.first_rank);
      Seat& seat = tree_.seats_[child.first_rank];
      if (seat.node < 0) seat = {made.node, seated++};
    }
    const bool has_this_rank = std::ranges::any_of(children, &Subtree::has_this_rank);
    if (has_this_rank) tree_.path_.push_back(std::move(made));
    return {children.front().first_rank, has_this_rank};
  }

  Subtree join_all(std::vector<Subtree> parts) {
    while (parts.size() > 1) {
      const std::size_t nodes = (parts.size() - 1) / kFanIn + 1;
      std::vector<Subtree> joined;
      for (std::size_t node = 0; node < nodes; ++node) {
        joined.push_back(join({parts.data() + node * parts.size() / nodes,
                               parts.data() + (node + 1) * parts.size() / nodes}));
      }
      parts = std::move(joined);
    }
    return parts.front();
  }

  CombiningTree& tree_;
  int rank_;
  int next_node_ = kFirstNode;
};

CombiningTree::CombiningTree(int rank, std::span<const Locality> localities, Node* nodes)
    : nodes_(nodes), seats_(localities.size()) {
  Builder(*this, rank).build(localities);
}

}  // namespace rankwise::backends::shm
