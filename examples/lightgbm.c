/* Trains LightGBM across ranks, with rankwise in place of LightGBM's own sockets.

     rankwise run -n 2 rankwise-lightgbm PATH/lib_lightgbm.so model.txt

   Each rank has its own rows of a made-up regression problem. With a list such as
   127.0.0.1:12400,127.0.0.1:12401 as a third argument, LightGBM uses its sockets on those ports. */

#define _POSIX_C_SOURCE 200809L

#include <dlfcn.h>
#include <rankwise/rankwise_c.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { kRows = 20000, kFeatures = 100, kRounds = 100, kMostRanks = 256 };

/* LightGBM's hooks have no argument for a context, and no way to fail. */
static rw_group* group;

static void check(rw_status status) {
  if (status == RW_OK) return;
  fprintf(stderr, "%s\n", rw_error_message());
  exit(1);
}

static void* allocate(size_t bytes) {
  void* memory = malloc(bytes + 1);
  if (memory == NULL) exit(1);
  return memory;
}

/* Rank r's block goes to `output + starts[r]`. */
static void all_gather(char* input, int32_t input_bytes, const int32_t* starts,
                       const int32_t* lengths, int blocks, char* output, int32_t output_bytes) {
  (void)input_bytes;
  (void)output_bytes;
  void* rooms[kMostRanks];
  size_t bytes[kMostRanks];
  for (int rank = 0; rank < blocks; ++rank) {
    rooms[rank] = output + starts[rank];
    bytes[rank] = (size_t)lengths[rank];
  }
  /* The input may lie anywhere in the output, so it moves to its own place first. */
  const int me = rw_rank(group);
  memmove(rooms[me], input, bytes[me]);
  rw_parts* parts = NULL;
  check(rw_parts_create_in(rooms, bytes, blocks, &parts));
  check(rw_all_gather_v(group, rooms[me], bytes[me], RW_UINT8, parts, NULL));
  rw_parts_free(parts);
}

typedef void (*Reducer)(const char* from, char* into, int element_bytes, int32_t bytes);

/* The elements are LightGBM's own structs, so its function combines them, here in rank order. */
static void reduce_scatter(char* input, int32_t input_bytes, int element_bytes,
                           const int32_t* starts, const int32_t* lengths, int blocks, char* output,
                           int32_t output_bytes, const Reducer* reduce) {
  (void)input_bytes;
  (void)output_bytes;
  const void* sent[kMostRanks];
  size_t bytes[kMostRanks];
  for (int rank = 0; rank < blocks; ++rank) {
    sent[rank] = input + starts[rank];
    bytes[rank] = (size_t)lengths[rank];
  }
  rw_parts* parts = NULL;
  check(rw_parts_create(&parts));
  check(rw_all_to_all_v(group, sent, bytes, RW_UINT8, parts, NULL));
  const int32_t mine = lengths[rw_rank(group)];
  memcpy(output, rw_parts_get(parts, 0, NULL), (size_t)mine);
  for (int rank = 1; rank < blocks; ++rank) {
    (*reduce)(rw_parts_get(parts, rank, NULL), output, element_bytes, mine);
  }
  rw_parts_free(parts);
}

/* LightGBM's C interface. The library is loaded at run time, so that building needs none of it. */
static struct {
  const char* (*last_error)(void);
  int (*use_functions)(int ranks, int rank, void (*reduce_scatter)(void), void (*all_gather)(void));
  int (*use_sockets)(const char* machines, int port, int timeout_minutes, int ranks);
  int (*make_dataset)(const void* rows, int type, int32_t height, int32_t width, int is_row_major,
                      const char* parameters, void* like, void** dataset);
  int (*set_field)(void* dataset, const char* name, const void* values, int count, int type);
  int (*make_booster)(void* dataset, const char* parameters, void** booster);
  int (*boost)(void* booster, int* is_finished);
  int (*save)(void* booster, int first, int rounds, int importance, const char* path);
} lgbm;

static void find(void* library, const char* name, void* function) {
  void* const address = library != NULL ? dlsym(library, name) : NULL;
  if (address == NULL) {
    fprintf(stderr, "cannot load %s: %s\n", name, dlerror());
    exit(1);
  }
  memcpy(function, (const void*)&address, sizeof address);
}

static void load_lightgbm(const char* path) {
  void* const library = dlopen(path, RTLD_NOW);
  find(library, "LGBM_GetLastError", (void*)&lgbm.last_error);
  find(library, "LGBM_NetworkInitWithFunctions", (void*)&lgbm.use_functions);
  find(library, "LGBM_NetworkInit", (void*)&lgbm.use_sockets);
  find(library, "LGBM_DatasetCreateFromMat", (void*)&lgbm.make_dataset);
  find(library, "LGBM_DatasetSetField", (void*)&lgbm.set_field);
  find(library, "LGBM_BoosterCreate", (void*)&lgbm.make_booster);
  find(library, "LGBM_BoosterUpdateOneIter", (void*)&lgbm.boost);
  find(library, "LGBM_BoosterSaveModel", (void*)&lgbm.save);
}

static void check_lightgbm(int status) {
  if (status == 0) return;
  fprintf(stderr, "LightGBM: %s\n", lgbm.last_error());
  exit(1);
}

/* Returns the port in entry `index` of a list of hosts and ports. */
static int port_of(const char* machines, int index) {
  for (const char* at = strchr(machines, ':'); at != NULL; at = strchr(at + 1, ':')) {
    if (index-- == 0) return (int)strtol(at + 1, NULL, 10);
  }
  fprintf(stderr, "the list needs a host and a port for each rank\n");
  exit(2);
}

static void* make_dataset(const char* parameters) {
  enum { kFloat32 = 0 };
  float* rows = allocate(sizeof(float) * kRows * kFeatures);
  float* labels = allocate(sizeof(float) * kRows);
  uint64_t random = (uint64_t)rw_rank(group) + 1;
  for (size_t row = 0; row < kRows; ++row) {
    float* x = rows + row * kFeatures;
    for (int feature = 0; feature < kFeatures; ++feature) {
      random = random * 6364136223846793005U + 1442695040888963407U;
      x[feature] = (float)(random >> 40) / (1 << 24);
    }
    labels[row] = 3 * x[0] * x[1] - 2 * x[2] * x[2] + x[3] + x[4] * x[5] * x[6];
  }
  void* dataset = NULL;
  check_lightgbm(
      lgbm.make_dataset(rows, kFloat32, kRows, kFeatures, 1, parameters, NULL, &dataset));
  check_lightgbm(lgbm.set_field(dataset, "label", labels, kRows, kFloat32));
  free(rows);
  free(labels);
  return dataset;
}

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

int main(int argc, char** argv) {
  if (argc < 3 || argc > 4) {
    fprintf(stderr, "usage: %s LIB_LIGHTGBM MODEL_FILE [HOST:PORT,...]\n", argv[0]);
    return 2;
  }
  load_lightgbm(argv[1]);
  check(rw_group_create(NULL, &group));
  const int rank = rw_rank(group);
  const int size = rw_size(group);
  if (size > kMostRanks) {
    fprintf(stderr, "this example takes at most %d ranks\n", kMostRanks);
    return 2;
  }
  check_lightgbm(argc == 4 ? lgbm.use_sockets(argv[3], port_of(argv[3], rank), 1, size)
                           : lgbm.use_functions(size, rank, (void (*)(void))reduce_scatter,
                                                (void (*)(void))all_gather));
  char parameters[200];
  snprintf(parameters, sizeof parameters,
           "objective=regression tree_learner=data num_machines=%d pre_partition=true "
           "num_threads=1 deterministic=true force_row_wise=true verbosity=-1",
           size);
  void* booster = NULL;
  check_lightgbm(lgbm.make_booster(make_dataset(parameters), parameters, &booster));

  check(rw_barrier(group, NULL));
  const double start = seconds();
  for (int round = 0, is_finished = 0; round < kRounds && !is_finished; ++round) {
    check_lightgbm(lgbm.boost(booster, &is_finished));
  }
  if (rank == 0) {
    printf("%d rounds on %d ranks over %s: %.2f s\n", kRounds, size,
           argc == 4 ? "LightGBM's sockets" : "rankwise", seconds() - start);
    check_lightgbm(lgbm.save(booster, 0, -1, 0, argv[2]));
  }
  check(rw_group_close(group));
  rw_group_free(group);
  return 0;
}
