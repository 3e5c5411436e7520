#include "store/key_service.h"

#include <fmt/format.h>

#include <stdexcept>

#include "base/log.h"

namespace rankwise::store {
namespace {

void check_entry(const KeyRequest& entry) {
  constexpr std::size_t kNumberBytes = 21;
  if (entry.verb != KeyRequest::Set || entry.keys.size() != 1) {
    throw Error("received a malformed post");
  }
  if (entry.keys.front().size() + kNumberBytes <= Store::kMaxKeyBytes) return;
  throw std::invalid_argument(fmt::format("a log's name has {} bytes; the limit is {}",
                                          entry.keys.front().size(),
                                          Store::kMaxKeyBytes - kNumberBytes));
}

}  // namespace

void KeyService::request(net::Peer& peer, std::uint32_t id, KeyRequest request) {
  if (request.waits()) {
    if (waiters_.contains({&peer, id})) throw Error("a request's id is in use");
    return advance({&peer, id}, {std::move(request)});
  }
  peer.reply(id, encode(table_.apply(request)));
  if (!request.changes()) return;
  for (const std::string& key : request.keys) release(key);
}

void KeyService::post(const KeyRequest& entry) {
  check_entry(entry);
  const std::string& log = entry.keys.front();
  const std::string key = log + "/" + table_.apply({KeyRequest::Add, {log}, {"1"}}).front();
  table_.apply({KeyRequest::Set, {key}, entry.values});
  release(key);
  release(log);
}

void KeyService::post_on_disconnect(net::Peer& peer, const KeyRequest& entry) {
  check_entry(entry);
  on_disconnect_[&peer] = {entry.keys.front(), std::string(entry.values.front())};
}

void KeyService::release(const std::string& key) {
  while (table_.find(key) != nullptr) {
    const auto watcher = watchers_.lower_bound({key, {}});
    if (watcher == watchers_.end() || watcher->first != key) break;
    const Caller caller = watcher->second;
    advance(caller, remove(waiters_.find(caller)));
  }
}

void KeyService::advance(Caller caller, Waiter waiter) {
  // All keys are checked again, because one that was there earlier may have been deleted since.
  const Store::Strings& keys = waiter.request.keys;
  for (std::size_t seen = 0; seen < keys.size(); ++seen) {
    if (table_.find(keys[waiter.watched]) == nullptr) {
      watchers_.emplace(keys[waiter.watched], caller);
      waiters_.emplace(caller, std::move(waiter));
      return;
    }
    waiter.watched = (waiter.watched + 1) % keys.size();
  }
  try {
    caller.first->reply(caller.second, encode(table_.apply(waiter.request)));
  } catch (const std::exception&) {
    caller.first->reject(caller.second, Failure::current());
  }
}

KeyService::Waiter KeyService::remove(Waiters::iterator waiter) {
  auto node = waiters_.extract(waiter);
  watchers_.erase({node.mapped().request.keys[node.mapped().watched], node.key()});
  return std::move(node.mapped());
}

void KeyService::cancel(net::Peer& peer, std::uint32_t id) {
  const auto waiter = waiters_.find({&peer, id});
  if (waiter != waiters_.end()) peer.reject(id, table_.timed_out(remove(waiter).request.keys));
}

void KeyService::forget(net::Peer& peer) {
  auto waiter = waiters_.lower_bound({&peer, 0});
  while (waiter != waiters_.end() && waiter->first.first == &peer) remove(waiter++);
  const auto entry = on_disconnect_.extract(&peer);
  if (!entry) return;
  try {
    post({KeyRequest::Set, {entry.mapped().first}, {entry.mapped().second}});
  } catch (const std::invalid_argument& error) {
    log::write(log::Warning, fmt::format("the last entry of ({}) is lost: {}",
                                         peer.process().describe(), error.what()));
  }
}

}  // namespace rankwise::store
