#include "rankwise/detail/agent.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <limits>
#include <map>

#include "base/deadline.h"
#include "base/serialize.h"
#include "base/text.h"
#include "net/secret.h"
#include "rankwise/world.h"

namespace rankwise::detail {
namespace {

constexpr Seconds kForever{std::numeric_limits<double>::infinity()};
constexpr std::size_t kMostNamesListed = 16;

}  // namespace

Agent::Agent(const std::string& name, const rpc::Options& options, std::string_view note) {
  const Group group = options.group ? *options.group : default_group();
  rank_ = group.rank();
  try {
    if (options.threads < 1 || options.max_message_bytes < 1) {
      throw std::invalid_argument("threads and max_message_bytes must be 1 or more");
    }
    timeout_ = checked_timeout(options.timeout.value_or(group.timeout()));
  } catch (const std::invalid_argument& error) {
    group.refuse(error.what());
    throw;
  }

  const std::uint64_t own_limit = options.max_message_bytes;
  std::uint64_t limit = own_limit;
  std::string nonce;
  for (const std::string& entry : group.all_gather_object(
           encode(name, note, own_limit, rank_ == 0 ? net::make_secret() : ""))) {
    Reader in(entry);
    names_.push_back(in.get<std::string>());
    notes_.push_back(in.get<std::string>());
    limit = std::min(limit, in.get<std::uint64_t>());
    nonce += in.get<std::string>();
  }
  check_names();

  std::string place;
  try {
    node_.emplace(NodeOptions{group.derive_secret(nonce), limit, options.threads});
    const std::string host = group.address();
    place = encode(host, node_->listen(host, 0));
  } catch (const std::exception& error) {
    group.abort(error.what());
    throw;
  }
  peers_ = std::vector<Peer>(group.size());
  const std::vector<std::string> places = group.all_gather_object(place);
  for (int rank = 0; rank < group.size(); ++rank) {
    Reader in(places[rank]);
    peers_[rank].host = in.get<std::string>();
    peers_[rank].port = in.get<int>();
    peers_[rank].global_rank = group.global_ranks()[rank];
  }
  sync_group_ = group.split(0);
}

void Agent::check_names() const {
  std::map<std::string_view, std::vector<int>> owners;
  for (int rank = 0; rank < std::ssize(names_); ++rank) owners[names_[rank]].push_back(rank);
  for (const auto& [name, ranks] : owners) {
    if (name.empty()) {
      throw std::invalid_argument(fmt::format("{} gave an empty name", format_ranks(ranks)));
    }
    if (ranks.size() > 1) {
      throw std::invalid_argument(
          fmt::format("{} gave the duplicate name \"{}\"; each worker needs its own",
                      format_ranks(ranks), name));
    }
  }
}

int Agent::rank_of(std::string_view name) const {
  const auto found = std::ranges::find(names_, name);
  if (found != names_.end()) return found - names_.begin();
  const auto listed = std::span(names_).first(std::min(names_.size(), kMostNamesListed));
  throw std::invalid_argument(fmt::format("there is no worker \"{}\"; there are \"{}\"{}", name,
                                          fmt::join(listed, "\", \""),
                                          listed.size() < names_.size() ? " and more" : ""));
}

Link Agent::link_to(int rank, Seconds timeout) {
  Peer& peer = peers_.at(rank);
  std::unique_lock lock(mutex_);
  if (peer.link) return peer.link;
  lock.unlock();

  const Deadline deadline(timeout);
  const std::string name = fmt::format("worker \"{}\" (rank {})", names_[rank], peer.global_rank);
  std::unique_lock dialing(peer.dialing, std::defer_lock);
  if (!poll_until(deadline, [&] { return dialing.try_lock(); })) {
    throw TimeoutError(fmt::format("cannot reach {} within {:g} s", name, timeout.count()),
                       {peer.global_rank});
  }
  if (peer.link) return peer.link;
  Link link;
  try {
    link = node_->connect(peer.host, peer.port, name, peer.global_rank, deadline.left());
  } catch (const RendezvousError& error) {  // Its port has gone to another program.
    throw PeerLostError(error.what(), {peer.global_rank});
  }
  lock.lock();
  return peer.link = link;
}

Call Agent::call(int rank, std::string_view handler, Message message,
                 std::optional<Seconds> timeout) {
  const Seconds limit = checked_timeout(timeout.value_or(timeout_));
  return node_->call({{link_to(rank, limit), std::move(message)}}, handler, limit).front();
}

Group Agent::sync_group() {
  const std::lock_guard lock(mutex_);
  return sync_group_.value();
}

// A round waits until this worker is idle, and asks whether any has begun a call since the round
// before. If none has, all were idle at the moment when that round ended, so nothing is in flight.
void Agent::sync(std::optional<Seconds> timeout) {
  if (node_->serves_here()) throw Error("a handler cannot wait for all calls, since it is one");
  const Deadline deadline(checked_timeout(timeout.value_or(kForever)));
  const auto left = [&] { return std::max<Seconds>(deadline.left(), kWaitSlice); };
  std::optional<std::uint64_t> before;
  for (std::array<int, 1> busy{1}; busy[0] != 0;) {
    const Group group = sync_group();
    const auto begun = node_->wait_until_idle(left());
    if (!begun || deadline.passed()) {
      const std::string text = fmt::format("worker \"{}\" still has calls in flight after {:g} s",
                                           names_[rank_], deadline.timeout().count());
      group.abort(text);
      throw TimeoutError(text, {peers_[rank_].global_rank});
    }
    busy[0] = std::exchange(before, begun) == begun ? 0 : 1;
    try {
      group.set_timeout(left());
      group.all_reduce(busy, ReduceOp::Max);
    } catch (const AbortedError& error) {
      throw AbortedError(fmt::format("cannot wait for the job's calls, since an earlier wait was "
                                     "cut short or the group was closed: {}",
                                     error.what()),
                         error.ranks());
    } catch (const PeerLostError& error) {
      std::string text = error.what();
      for (int rank = 0; rank < std::ssize(names_); ++rank) {
        if (std::ranges::count(error.ranks(), peers_[rank].global_rank) == 0) continue;
        text = fmt::format("lost worker \"{}\": {}", names_[rank], text);
      }
      if (!loss_) loss_.emplace(text, error.ranks());
      std::optional<Group> survivors;
      try {
        survivors = group.shrink(left());
      } catch (const Error&) {
        break;
      }
      const std::lock_guard lock(mutex_);
      sync_group_.swap(survivors);
      busy[0] = 1;
      before.reset();
    }
  }
  if (loss_) throw PeerLostError(*loss_);
}

void Agent::close() {
  node_->close("RPC has been shut down on this worker");
  sync_group().close(false);
}

}  // namespace rankwise::detail
