#pragma once

#include <array>
#include <memory>
#include <vector>

#include "backends/interface/scratch.h"
#include "backends/network/peer_table.h"

namespace rankwise::backends::network {

/// The first step of every collective, in which ranks compare signatures by recursive doubling. Its
/// pattern does not depend on the call, and each message fits a receive that is already posted, so
/// ranks that disagree find out. A small call's payload rides along, and then that is all.
///
/// With a rank count that is no power of two, some even ranks leave their part to the next rank,
/// and get the outcome from it. So what a rank has heard is always about a run of ranks.
class Agreement {
 public:
  /// Collective.
  Agreement(Mesh& mesh, Monitor& monitor);

  /// Returns whether that has completed the call.
  bool run(const Collective& call);

 private:
  /// The ranks from `first` up to `end`.
  struct Run {
    int first;
    int end;
  };

  struct Inlet {
    Scratch room;
    std::unique_ptr<Request> request;
  };

  /// One round. There are two inlets, since the partner may be one call ahead.
  struct Partner {
    int rank;
    std::array<Inlet, 2> inlets{};
    int next = 0;
  };

  /// What rides with the signatures. Each sender has a block, all in a table by rank.
  struct Cargo {
    std::size_t block = 0;
    int only_sender = -1;
    /// If set, the table has one block, and those that arrive are reduced into it.
    const Arithmetic* folding = nullptr;
  };

  std::optional<Cargo> cargo_of(const Collective& call) const;
  void load(const Collective& call, const Cargo& cargo);
  void unload(const Collective& call, const Cargo& cargo);

  /// Returns whether all signatures are compatible. If so, every rank has the whole table.
  bool circulate(const Signature& call, const Cargo& cargo);
  void tell(const Partner& partner, const Cargo& cargo, Run about);
  void hear(Partner& partner, const Cargo& cargo, Run about);
  void post(const Partner& partner, Inlet& inlet);
  Bytes blocks(const Cargo& cargo, Run about);
  [[noreturn]] void report(const Signature& call);

  /// The first rank that a member of the power-of-two core speaks for.
  int first_of(int member) const { return member + std::min(member, extra_); }

  Mesh& mesh_;
  Monitor& monitor_;
  int core_;
  int extra_;
  std::size_t capacity_;
  std::optional<Partner> twin_;
  std::vector<Partner> rounds_;
  Scratch memory_;
  std::byte* table_;  ///< In memory_, after room for a header.
  std::vector<const std::byte*> sources_;
  Signature merged_;
  bool agreed_ = true;
};

}  // namespace rankwise::backends::network
