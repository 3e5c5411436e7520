// The calls common to all stores, and PrefixStore.

#include "rankwise/store.h"

#include <stdexcept>

#include "base/deadline.h"
#include "store/key_request.h"

namespace rankwise {

using store::KeyRequest;

Store::Store(Seconds timeout) : timeout_(checked_timeout(timeout)) {}

void Store::set(const std::string& key, std::string_view value) {
  execute({KeyRequest::Set, {key}, {value}}, timeout_);
}

void Store::multi_set(const Strings& keys, const Strings& values) {
  execute({KeyRequest::Set, keys, {values.begin(), values.end()}}, timeout_);
}

std::string Store::get(const std::string& key, std::optional<Seconds> timeout) {
  return std::move(multi_get({key}, timeout).at(0));
}

Store::Strings Store::multi_get(const Strings& keys, std::optional<Seconds> timeout) {
  return execute({KeyRequest::Get, keys}, checked_timeout(timeout.value_or(timeout_)));
}

void Store::wait(const Strings& keys, std::optional<Seconds> timeout) {
  execute({KeyRequest::Wait, keys}, checked_timeout(timeout.value_or(timeout_)));
}

std::int64_t Store::add(const std::string& key, std::int64_t amount) {
  return std::stoll(execute({KeyRequest::Add, {key}, {std::to_string(amount)}}, timeout_).at(0));
}

std::string Store::compare_set(const std::string& key, const std::string& expected,
                               const std::string& desired) {
  return std::move(execute({KeyRequest::CompareSet, {key}, {expected, desired}}, timeout_).at(0));
}

bool Store::check(const Strings& keys) {
  return execute({KeyRequest::Check, keys}, timeout_).at(0) == "1";
}

bool Store::delete_key(const std::string& key) {
  return execute({KeyRequest::Delete, {key}}, timeout_).at(0) == "1";
}

std::size_t Store::num_keys() { return std::stoull(execute({KeyRequest::Count}, timeout_).at(0)); }

PrefixStore::PrefixStore(const std::string& prefix, std::shared_ptr<Store> store)
    : Store(store ? store->timeout() : throw std::invalid_argument("PrefixStore needs a store")),
      prefix_(prefix + "/"),
      store_(std::move(store)) {}

Store::Strings PrefixStore::execute(KeyRequest request, Seconds timeout) {
  for (std::string& key : request.keys) key.insert(0, prefix_);
  return store_->execute(std::move(request), timeout);
}

}  // namespace rankwise
