#include "store/service.h"

#include <algorithm>

namespace rankwise::store {

bool Service::in_use() const {
  return registry_.in_use() || std::ranges::any_of(outsiders_, [this](net::Peer* peer) {
           return !registry_.is_joining(*peer);
         });
}

void Service::arrived(net::Peer& peer) {
  if (peer.process() != self_) outsiders_.insert(&peer);
}

void Service::request(net::Peer& peer, std::uint32_t id, std::string_view payload) {
  Reader in(payload);
  switch (in.get<Topic>()) {
    case Topic::Keys:
      return keys_.request(peer, id, in.get<KeyRequest>());
    case Topic::Post:
      keys_.post(in.get<KeyRequest>());
      return peer.reply(id);
    case Topic::PostOnDisconnect:
      keys_.post_on_disconnect(peer, in.get<KeyRequest>());
      return peer.reply(id);
    case Topic::Join:
      return registry_.join(peer, id, in.get<JoinRequest>());
    case Topic::ExitReport:
      registry_.note_exit(in.get<ExitReport>());
      return peer.reply(id);
    case Topic::Meet:
      return registry_.attend(peer, id, in.get<BarrierRequest>());
    case Topic::MembershipRequest:
      return registry_.muster(peer, id, in.get<MembershipRequest>());
    case Topic::RollCall: {
      const auto query = in.get<Query>();
      return registry_.call_roll(peer, id, query, in.get<std::string>());
    }
    case Topic::Identify:
      return peer.reply(id, encode(registry_.identify(peer, in.get<std::vector<int>>())));
    case Topic::JobSnapshot:
      return peer.reply(id, encode(registry_.census(peer)));
    case Topic::Survey: {
      const auto job = in.get<std::uint64_t>();
      return registry_.survey(peer, id, job, in.get<Query>());
    }
  }
  throw Error("the store's server does not know this request; it may be an older version");
}

void Service::cancel(net::Peer& peer, std::uint32_t id) {
  keys_.cancel(peer, id);
  registry_.cancel(peer, id);
}

void Service::notification(net::Peer& peer, std::string_view payload) {
  registry_.relay(peer, decode<Notice>(payload));
}

void Service::gone(net::Peer& peer, const net::CloseInfo& close_info) {
  keys_.forget(peer);
  registry_.forget(peer, close_info);
  outsiders_.erase(&peer);
}

}  // namespace rankwise::store
