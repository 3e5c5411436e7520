#include "c_api/boundary.h"
#include "rankwise/world.h"

namespace rankwise {

rw_group* to_c(const Group& group) { return new rw_group{group}; }

const Group& from_c(const rw_group* group) { return c_api::required(group, "group").group; }

namespace c_api {
namespace {

constexpr std::size_t kFirstOptionsBytes = 64;

GroupOptions options_of(const rw_options* given) {
  if (given == nullptr) return {};
  const rw_options options =
      read_struct<rw_options>(*given, RW_OPTIONS_INIT, kFirstOptionsBytes, "RW_OPTIONS_INIT");
  const auto text = [](const char* value) {
    return value != nullptr ? std::optional<std::string>(value) : std::nullopt;
  };
  const auto number = [](int value) { return value != -1 ? std::optional(value) : std::nullopt; };
  return {.backend = text(options.backend).value_or("auto"),
          .rank = number(options.rank),
          .world_size = number(options.world_size),
          .master_addr = text(options.master_addr),
          .master_port = number(options.master_port),
          .device = text(options.device),
          .timeout = timeout_of(options.timeout),
          .token = text(options.token),
          .join = options.join != -1 ? std::optional(options.join != 0) : std::nullopt};
}

/// Sets `*result` to a handle for the group that `make` returns, or else to null.
template <class Make>
rw_status give_group(rw_group** result, Make make) {
  return status_of([&] {
    required(result, "the place for the new group") = nullptr;
    if (const std::optional<Group> made = make()) *result = to_c(*made);
  });
}

/// As give_group, for a collective of `parent`, whose other ranks hear of a missing `result`.
template <class Make>
rw_status give_child(const rw_group* parent, rw_group** result, Make make) {
  if (result == nullptr && parent != nullptr) {
    status_of([&] { parent->group.refuse("the place for the new group is NULL"); });
  }
  return give_group(result, make);
}

/// A list that cannot be read counts as empty, which the group refuses.
std::vector<int> listed(const int* ranks, int count) {
  return ranks != nullptr && count > 0 ? std::vector(ranks, ranks + count) : std::vector<int>{};
}

}  // namespace
}  // namespace c_api
}  // namespace rankwise

using rankwise::from_c;
using rankwise::c_api::give_child;
using rankwise::c_api::give_group;
using rankwise::c_api::listed;
using rankwise::c_api::status_of;
using rankwise::c_api::timeout_of;

const char* rw_version() { return rankwise::version().data(); }

rw_status rw_group_create(const rw_options* options, rw_group** group) {
  return give_group(group, [&] { return rankwise::Group(rankwise::c_api::options_of(options)); });
}

rw_status rw_group_default(rw_group** group) { return give_group(group, rankwise::default_group); }

rw_status rw_group_close(rw_group* group) {
  return status_of([&] { from_c(group).close(); });
}

void rw_group_free(rw_group* group) { delete group; }

int rw_rank(const rw_group* group) { return group != nullptr ? group->group.rank() : -1; }
int rw_size(const rw_group* group) { return group != nullptr ? group->group.size() : -1; }
int rw_local_rank(const rw_group* group) {
  return group != nullptr ? group->group.local_rank() : -1;
}
const int* rw_global_ranks(const rw_group* group) {
  return group != nullptr ? group->group.global_ranks().data() : nullptr;
}
const char* rw_backend(const rw_group* group) {
  return group != nullptr ? group->group.backend().c_str() : nullptr;
}
const char* rw_group_id(const rw_group* group) {
  return group != nullptr ? group->group.id().c_str() : nullptr;
}

rw_status rw_set_timeout(rw_group* group, double seconds) {
  return status_of([&] { from_c(group).set_timeout(rankwise::Seconds(seconds)); });
}

rw_status rw_abort(rw_group* group, const char* reason) {
  return status_of([&] { from_c(group).abort(reason != nullptr ? reason : ""); });
}

rw_status rw_split(rw_group* group, int64_t color, int64_t key, rw_group** part) {
  return give_child(group, part, [&] {
    return from_c(group).split(color >= 0 ? std::optional(color) : std::nullopt, key);
  });
}

rw_status rw_split_by_host(rw_group* group, rw_group** part) {
  return give_child(group, part, [&] { return from_c(group).split_by_host(); });
}

rw_status rw_new_group(rw_group* group, const int* ranks, int count, rw_group** part) {
  return give_child(group, part, [&] { return from_c(group).new_group(listed(ranks, count)); });
}

rw_status rw_subgroup(rw_group* group, const int* ranks, int count, double timeout,
                      rw_group** part) {
  return give_group(
      part, [&] { return from_c(group).subgroup(listed(ranks, count), timeout_of(timeout)); });
}

rw_status rw_shrink(rw_group* group, double timeout, rw_group** smaller) {
  return give_group(smaller, [&] { return from_c(group).shrink(timeout_of(timeout)); });
}

rw_status rw_grow(rw_group* group, double timeout, rw_group** larger) {
  return give_child(group, larger, [&] {
    const rankwise::Group grown = from_c(group).grow(timeout_of(timeout));
    return grown != from_c(group) ? std::optional(grown) : std::nullopt;
  });
}
