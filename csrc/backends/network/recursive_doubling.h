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
class RecursiveDoubling {
 public:
  /// Collective.
  RecursiveDoubling(PeerTable& peer_table, Monitor& monitor);

  /// Returns whether that has completed the call.
  bool run(const Collective& call);

 private:
  /// The ranks from `first` up to `end`.
  struct Run {
    int first;
    int end;
  };

  struct PostedReceive {
    Scratch room;
    std::unique_ptr<Request> request;
  };

  /// One round. There are two inlets, since the partner may be one call ahead.
  struct Partner {
    int rank;
    std::array<PostedReceive, 2> receives{};
    int next = 0;
  };

  /// What rides with the signatures. Each sender has a block, all in a table by rank.
  struct InlinePayload {
    std::size_t block = 0;
    int only_sender = -1;
    /// If set, the table has one block, and those that arrive are reduced into it.
    const Arithmetic* reduction = nullptr;
  };

  std::optional<InlinePayload> inline_payload_of(const Collective& call) const;
  void load(const Collective& call, const InlinePayload& inlined);
  void unload(const Collective& call, const InlinePayload& inlined);

  /// Returns whether all signatures are compatible. If so, every rank has the whole table.
  bool exchange_all(const Signature& call, const InlinePayload& inlined);
  void send_to(const Partner& partner, const InlinePayload& inlined, Run about);
  void receive_from(Partner& partner, const InlinePayload& inlined, Run about);
  void post(const Partner& partner, PostedReceive& receive);
  Bytes blocks(const InlinePayload& inlined, Run about);
  [[noreturn]] void report(const Signature& call);

  /// The first rank that a member of the power-of-two core speaks for.
  int first_of(int member) const { return member + std::min(member, extra_); }

  PeerTable& peer_table_;
  Monitor& monitor_;
  int impl_;
  int extra_;
  std::size_t capacity_;
  std::optional<Partner> neighbour_;
  std::vector<Partner> rounds_;
  Scratch memory_;
  std::byte* table_;  ///< In memory_, after room for a header.
  std::vector<const std::byte*> sources_;
  Signature merged_;
  bool agreed_ = true;
};

}  // namespace rankwise::backends::network
