/* Makes every call of the C interface on three ranks, and checks the results. */

#include <rankwise/rankwise_c.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kSize = 3 };

static rw_group* world;
static int rank;

static void expect(int condition, const char* text, int line) {
  if (condition) return;
  fprintf(stderr, "line %d: %s (the last error: %s)\n", line, text, rw_error_message());
  exit(1);
}
#define EXPECT(condition) expect(condition, #condition, __LINE__)
#define OK(call) EXPECT((call) == RW_OK)

static int says(const char* words) { return strstr(rw_error_message(), words) != NULL; }

static int holds(const int32_t* values, int32_t a, int32_t b, int32_t c) {
  return values[0] == a && values[1] == b && values[2] == c;
}

static int has_part(const rw_parts* parts, int index, const void* expected, size_t bytes) {
  size_t got = 0;
  const void* data = rw_parts_get(parts, index, &got);
  return got == bytes && (bytes == 0 || memcmp(data, expected, bytes) == 0);
}

/* Waits for a call, if it was only started. */
static void finish(rw_work** work) {
  if (work == NULL) return;
  OK(rw_wait(*work, RW_NO_TIMEOUT, NULL));
  EXPECT(rw_done(*work));
  rw_work_free(*work);
}
#define DONE(call) (OK(call), finish(work))

static void even_collectives(rw_work** work) {
  const int32_t x[kSize] = {rank, 10 + rank, 20 + rank};
  int32_t out[kSize] = {rank, rank, rank};
  DONE(rw_barrier(world, work));
  DONE(rw_broadcast(world, out, 3, RW_INT32, 2, work));
  EXPECT(holds(out, 2, 2, 2));
  DONE(rw_all_reduce(world, x, out, 3, RW_INT32, RW_SUM, work));
  EXPECT(holds(out, 3, 33, 63));
  DONE(rw_reduce(world, x, rank == 1 ? out : NULL, 3, RW_INT32, RW_MAX, 1, work));
  EXPECT(rank != 1 || holds(out, 2, 12, 22));
  DONE(rw_all_gather(world, x, out, 1, RW_INT32, work));
  EXPECT(holds(out, 0, 1, 2));
  DONE(rw_gather(world, x + 1, rank == 1 ? out : NULL, 1, RW_INT32, 1, work));
  EXPECT(rank != 1 || holds(out, 10, 11, 12));
  DONE(rw_scatter(world, rank == 1 ? x : NULL, out, 1, RW_INT32, 1, work));
  EXPECT(out[0] == 10 * rank + 1);
  DONE(rw_reduce_scatter(world, x, out, 1, RW_INT32, RW_SUM, work));
  EXPECT(out[0] == 30 * rank + 3);
  DONE(rw_all_to_all(world, x, out, 1, RW_INT32, work));
  EXPECT(holds(out, 10 * rank, 10 * rank + 1, 10 * rank + 2));
  DONE(rw_scan(world, x + 1, out, 1, RW_INT32, RW_SUM, 1, work));
  EXPECT(out[0] == 10 * rank + rank / 2);
}

static void uneven_collectives(rw_work** work) {
  static const int16_t values[kSize] = {7, 8, 9};
  const void* const xs[kSize] = {values, values, values};
  const size_t counts[kSize] = {0, 1, 2};
  const size_t mine = counts[rank];
  rw_parts* parts = NULL;
  OK(rw_parts_create(&parts));
  DONE(rw_all_gather_v(world, values, mine, RW_INT16, parts, work));
  EXPECT(has_part(parts, 0, values, 0) && has_part(parts, 2, values, 4));
  DONE(rw_gather_v(world, values, mine, RW_INT16, 1, parts, work));
  EXPECT(has_part(parts, 2, values, rank == 1 ? 4 : 0));
  DONE(rw_scatter_v(world, rank == 1 ? xs : NULL, counts, RW_INT16, 1, parts, work));
  EXPECT(has_part(parts, 0, values, 2 * mine));
  DONE(rw_all_to_all_v(world, xs, counts, RW_INT16, parts, work));
  EXPECT(has_part(parts, 1, values, 2 * mine));
  DONE(rw_broadcast_object(world, "abc", mine, 2, parts, work));
  EXPECT(has_part(parts, 0, "ab", 2));
  DONE(rw_all_gather_object(world, "abc", mine, parts, work));
  EXPECT(has_part(parts, 1, "a", 1));
  DONE(rw_gather_object(world, "abc", mine, 0, parts, work));
  EXPECT(has_part(parts, 2, "ab", rank == 0 ? 2 : 0));
  DONE(rw_scatter_object(world, xs, counts, 0, parts, work));
  EXPECT(has_part(parts, 0, values, mine));
  DONE(rw_broadcast_object(world, "a result is sent on", 19, 0, parts, work));
  DONE(rw_all_gather_v(world, rw_parts_get(parts, 0, NULL), 19, RW_UINT8, parts, work));
  EXPECT(has_part(parts, 0, "a result is sent on", 19));
  EXPECT(has_part(parts, 2, "a result is sent on", 19));
  rw_parts_free(parts);

  char joined[] = "...";
  void* const rooms[kSize] = {joined, joined + 2, joined};
  OK(rw_parts_create_in(rooms, counts, kSize, &parts));
  DONE(rw_all_gather_v(world, "xy", mine, RW_UINT8, parts, work));
  EXPECT(strcmp(joined, "xyx") == 0);
  rw_parts_free(parts);
}

/* Each part arrives where the one for another rank was. */
static void parts_overwrite_the_input(void) {
  enum { kLength = 300000 };
  static char memory[kSize][kLength];
  const void* const xs[kSize] = {memory[0], memory[1], memory[2]};
  void* const rooms[kSize] = {memory[2], memory[0], memory[1]};
  const size_t counts[kSize] = {kLength, kLength, kLength};
  rw_parts* parts = NULL;
  for (int to = 0; to < kSize; ++to) memset(memory[to], 10 * rank + to, kLength);
  OK(rw_parts_create_in(rooms, counts, kSize, &parts));
  OK(rw_all_to_all_v(world, xs, counts, RW_UINT8, parts, NULL));
  for (int from = 0; from < kSize; ++from) {
    const char* room = rooms[from];
    EXPECT(room[0] == 10 * from + rank && memcmp(room, room + 1, kLength - 1) == 0);
  }
  rw_parts_free(parts);
}

static void messages(void) {
  const int after = (rank + 1) % kSize;
  const int before = (rank + kSize - 1) % kSize;
  int32_t x = rank;
  int sender = 0;
  OK(rw_sendrecv(world, &x, 1, rank < 2 ? after : RW_NO_PEER, &x, 1, rank > 0 ? before : RW_NO_PEER,
                 RW_INT32, 0, &sender));
  EXPECT(rank > 0 ? x == before && sender == before : x == 0 && sender == RW_NO_PEER);

  rw_dtype pair = 0;
  rw_parts* parts = NULL;
  rw_message message = RW_MESSAGE_INIT;
  OK(rw_dtype_named("pair", 2, &pair));
  OK(rw_parts_create(&parts));
  OK(rw_probe(world, before, 1, 0, &message));
  EXPECT(message.source == RW_NO_PEER);
  OK(rw_send(world, "abcd", 2, pair, after, 2, NULL));
  OK(rw_send_object(world, "abc", 3, after, 2, NULL));
  OK(rw_probe(world, RW_ANY_SOURCE, 2, 1, &message));
  EXPECT(message.source == before && message.count == 2 && message.dtype == pair);
  OK(rw_recv_v(world, message.dtype, RW_ANY_SOURCE, 2, parts, &sender, NULL));
  EXPECT(sender == before && has_part(parts, 0, "abcd", 4));
  OK(rw_recv_object(world, before, 2, parts, NULL, NULL));
  EXPECT(has_part(parts, 0, "abc", 3));
  rw_parts_free(parts);

  int32_t never = 0;
  int index = 0;
  int cancelled = 0;
  rw_work* works[3] = {NULL, NULL, NULL};
  OK(rw_recv(world, &never, 1, RW_INT32, before, 3, NULL, &works[0]));
  OK(rw_recv(world, &x, 1, RW_INT32, RW_ANY_SOURCE, 4, NULL, &works[2]));
  OK(rw_send(world, &rank, 1, RW_INT32, after, 4, NULL));
  OK(rw_wait_any(works, 3, RW_NO_TIMEOUT, &index));
  OK(rw_cancel(works[index], &cancelled));
  EXPECT(!cancelled);
  OK(rw_wait(works[index], RW_NO_TIMEOUT, &sender));
  EXPECT(index == 2 && sender == before && x == before);
  EXPECT(rw_wait(works[0], 0.01, NULL) == RW_TIMEOUT);
  OK(rw_cancel(works[0], &cancelled));
  EXPECT(cancelled);
  rw_work_free(works[0]);
  rw_work_free(works[2]);
}

static void expect_group(rw_group* group, int size, int place) {
  EXPECT(rw_size(group) == size && rw_rank(group) == place);
  if (group != NULL) OK(rw_barrier(group, NULL));
  rw_group_free(group);
}

static void groups(void) {
  const int listed[] = {2, 0};
  rw_group* part = NULL;
  OK(rw_split(world, rank - 1 < 0 ? -1 : 5, -rank, &part));
  expect_group(part, rank > 0 ? 2 : -1, rank > 0 ? 2 - rank : -1);
  OK(rw_split_by_host(world, &part));
  expect_group(part, kSize, rw_local_rank(world));
  OK(rw_new_group(world, listed, 2, &part));
  expect_group(part, rank != 1 ? 2 : -1, rank != 1 ? rank == 0 : -1);
  if (rank != 1) {
    OK(rw_subgroup(world, listed, 2, RW_NO_TIMEOUT, &part));
    EXPECT(rw_global_ranks(part)[0] == 2);
    expect_group(part, 2, rank == 0);
  }
  OK(rw_grow(world, RW_NO_TIMEOUT, &part));
  EXPECT(part == NULL);
}

static void bad_arguments(void) {
  float x[2] = {0, 0};
  rw_call call = RW_CALL_INIT;
  EXPECT(rw_barrier(NULL, NULL) == RW_BAD_ARGUMENT && says("group is NULL"));
  EXPECT(rw_all_reduce(world, x, x, 1, 99, RW_SUM, NULL) == RW_BAD_ARGUMENT && says("rw_dtype"));
  EXPECT(rw_all_reduce(world, x, x, 1, RW_FLOAT32, RW_BXOR, NULL) == RW_BAD_ARGUMENT);
  EXPECT(rw_all_gather(world, x, x, SIZE_MAX / 2, RW_UINT8, NULL) == RW_BAD_ARGUMENT);
  EXPECT(rw_all_gather_v(world, x, 1, RW_FLOAT32, NULL, NULL) == RW_BAD_ARGUMENT);
  call.struct_size = 0;
  EXPECT(rw_run(world, &call, NULL, NULL) == RW_BAD_ARGUMENT && says("RW_CALL_INIT"));
  call.struct_size = sizeof call + 8;
  EXPECT(rw_run(world, &call, NULL, NULL) == RW_BAD_ARGUMENT && says("later library"));
  OK(rw_barrier(world, NULL));

  const int after = (rank + 1) % kSize;
  const int before = (rank + kSize - 1) % kSize;
  EXPECT(rw_sendrecv(world, x, 1, after, x, 1, before, 99, 0, NULL) == RW_BAD_ARGUMENT);
  OK(rw_sendrecv(world, x, 1, after, x, 1, before, RW_FLOAT32, 0, NULL));
}

/* Each of these fails a group of its own. */
static void mismatches(void) {
  char room[2];
  void* const rooms[] = {room};
  const size_t bytes[] = {sizeof room};
  rw_parts* parts = NULL;
  rw_group* group = NULL;
  rw_group* part = NULL;
  OK(rw_parts_create_in(rooms, bytes, 1, &parts));

  OK(rw_split(world, 0, rank, &group));
  if (rank == 2) OK(rw_send(group, "abc", 3, RW_UINT8, 1, 0, NULL));
  const rw_status status =
      rank == 1 ? rw_recv_v(group, RW_UINT8, 2, 0, parts, NULL, NULL) : rw_barrier(group, NULL);
  EXPECT(status == RW_MISMATCH && says("rank 2 (") && says("sends 3 bytes"));
  rw_group_free(group);

  OK(rw_split(world, 0, rank, &group));
  EXPECT(rw_broadcast_object(group, "abc", 3, 2, parts, NULL) == RW_MISMATCH && says("rank 2 ("));
  rw_group_free(group);

  OK(rw_split(world, 0, rank, &group));
  EXPECT(rank == 1 ? rw_split(group, -1, 0, NULL) == RW_BAD_ARGUMENT
                   : rw_split(group, 0, 0, &part) == RW_MISMATCH && says("is NULL"));
  OK(rw_barrier(world, NULL));
  rw_group_free(group);
  rw_parts_free(parts);
}

static void a_mismatch_and_the_way_on(void) {
  const int64_t shapes[2][2] = {{2, 3}, {3, 2}};
  float x[6] = {0};
  const int* at_fault = NULL;
  rw_call call = RW_CALL_INIT;
  call.kind = RW_ALL_REDUCE;
  call.dtype = RW_FLOAT32;
  call.input = call.output = x;
  call.input_count = call.output_count = 6;
  call.input_shape = shapes[rank == 2];
  call.input_ndim = 2;
  EXPECT(rw_run(world, &call, NULL, NULL) == RW_MISMATCH && says("of shape (3, 2)"));
  EXPECT(rw_error_ranks(&at_fault) == 1 && at_fault[0] == 2);
  if (rank == 2) return;
  rw_group* smaller = NULL;
  OK(rw_shrink(world, RW_NO_TIMEOUT, &smaller));
  expect_group(smaller, 2, rank);
}

int main(void) {
  rw_options options = RW_OPTIONS_INIT;
  options.timeout = 60;
  EXPECT(rw_group_default(&world) == RW_ERROR && world == NULL);
  OK(rw_group_create(&options, &world));
  rank = rw_rank(world);
  EXPECT(rw_size(world) == kSize && strcmp(rw_group_id(world), "world") == 0);
  rw_work* work = NULL;
  even_collectives(NULL);
  even_collectives(&work);
  uneven_collectives(NULL);
  uneven_collectives(&work);
  parts_overwrite_the_input();
  messages();
  groups();
  bad_arguments();
  mismatches();
  a_mismatch_and_the_way_on();
  OK(rw_group_close(world));
  printf("%s on %s\n", rw_version(), rw_backend(world));
  rw_group_free(world);
  return 0;
}
