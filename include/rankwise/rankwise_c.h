/* rankwise for C, and for the languages that can call C. It needs C99.

   Every function that can fail returns an rw_status, and none lets an exception out. The rules are
   those of rankwise/group.h: all ranks make the same collective calls in the same order, inputs and
   outputs may overlap, and after a failure of communication every later call on that group fails.

   A call whose last parameter is `work` blocks if that is NULL. Otherwise it only starts, and sets
   `*work`. Its buffers must then stay as they are until it has finished. */
#ifndef RANKWISE_RANKWISE_C_H
#define RANKWISE_RANKWISE_C_H

/* NOLINTBEGIN(modernize-*,readability-identifier-naming,performance-enum-size): this is C. */

#include <stddef.h>
#include <stdint.h>

#include "rankwise/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Errors */

typedef enum rw_status {
  RW_OK = 0,
  RW_ERROR = 1,       /**< A failure that is none of those below. */
  RW_MISMATCH = 2,    /**< Ranks made different calls. */
  RW_PEER_LOST = 3,   /**< A rank died, or left while others needed it. */
  RW_TIMEOUT = 4,     /**< A wait lasted too long. */
  RW_ABORTED = 5,     /**< A rank gave up, or the group is closed. */
  RW_RENDEZVOUS = 6,  /**< A group could not be formed. */
  RW_BAD_ARGUMENT = 7 /**< Nothing was sent. The group stays usable if all ranks get this. */
} rw_status;

/** The full text of this thread's last failure. It is valid until the thread's next one. */
RANKWISE_API const char* rw_error_message(void);
/** Points `*ranks` at the global ranks at fault in that failure, and returns how many they are. */
RANKWISE_API int rw_error_ranks(const int** ranks);

/** The version of the loaded library, such as "0.2.0". */
RANKWISE_API const char* rw_version(void);

/* Elements and operators */

/** One of the constants below, or what rw_dtype_named() gives. */
typedef uint64_t rw_dtype;
enum {
  RW_BOOL,
  RW_INT8,
  RW_INT16,
  RW_INT32,
  RW_INT64,
  RW_UINT8,
  RW_UINT16,
  RW_UINT32,
  RW_UINT64,
  RW_FLOAT16,
  RW_BFLOAT16,
  RW_FLOAT32,
  RW_FLOAT64,
  RW_COMPLEX64,
  RW_COMPLEX128
};

/** Makes a dtype that can only be moved, such as a struct. Ranks compare its name and its size. */
RANKWISE_API rw_status rw_dtype_named(const char* name, size_t size, rw_dtype* dtype);

typedef enum rw_op { RW_SUM, RW_AVG, RW_PROD, RW_MIN, RW_MAX, RW_BAND, RW_BOR, RW_BXOR } rw_op;

enum {
  RW_ANY_SOURCE = -1, /**< As the source of a receive: whichever rank sends first. */
  RW_NO_PEER = -2,    /**< As a peer of rw_sendrecv(): that side is skipped. */
  RW_NO_TIMEOUT = -1  /**< As a timeout: none, apart from the group's own. */
};

/* Groups */

/** A handle to a group. Any thread may use one. */
typedef struct rw_group rw_group;
/** A call in flight. */
typedef struct rw_work rw_work;

/** Start from RW_OPTIONS_INIT. What stays unset comes from the environment, as in GroupOptions.
    Later versions may add fields at the end, and tell by `struct_size` which ones a program has. */
typedef struct rw_options {
  size_t struct_size;
  const char* backend;
  const char* master_addr;
  const char* token;
  const char* device;
  double timeout; /**< In seconds. */
  int rank;
  int world_size;
  int master_port;
  int join; /**< 1 to wait for rw_grow() in a running job, or 0 not to. */
} rw_options;
#define RW_OPTIONS_INIT \
  { sizeof(rw_options), NULL, NULL, NULL, NULL, -1, -1, -1, -1, -1 }

/** Meets the other ranks. `options` may be NULL. */
RANKWISE_API rw_status rw_group_create(const rw_options* options, rw_group** group);
/** Makes a handle to the default group, which Python or C++ code in this process has made. */
RANKWISE_API rw_status rw_group_default(rw_group** group);
/** Leaves the group, once its started collectives have finished. The handle stays valid. */
RANKWISE_API rw_status rw_group_close(rw_group* group);
/** Frees a handle, which may be NULL. The group closes with its last handle, without waiting. */
RANKWISE_API void rw_group_free(rw_group* group);

/** These return -1 or NULL for a NULL group. A text lives as long as the handle. */
RANKWISE_API int rw_rank(const rw_group* group);
RANKWISE_API int rw_size(const rw_group* group);
RANKWISE_API int rw_local_rank(const rw_group* group);
RANKWISE_API const int* rw_global_ranks(const rw_group* group);
RANKWISE_API const char* rw_backend(const rw_group* group);
RANKWISE_API const char* rw_group_id(const rw_group* group);

RANKWISE_API rw_status rw_set_timeout(rw_group* group, double seconds);
/** Fails the group on every rank. `reason` may be NULL. */
RANKWISE_API rw_status rw_abort(rw_group* group, const char* reason);

/** Collective. Ranks of equal `color` form a group, ordered by `key`, then by rank. A rank with a
    negative color gets NULL. */
RANKWISE_API rw_status rw_split(rw_group* group, int64_t color, int64_t key, rw_group** part);
/** Collective. The ranks of each host form a group. */
RANKWISE_API rw_status rw_split_by_host(rw_group* group, rw_group** part);
/** Collective. The listed ranks form a group, in that order. The others get NULL. */
RANKWISE_API rw_status rw_new_group(rw_group* group, const int* ranks, int count, rw_group** part);
/** The same, but only the listed ranks call it. */
RANKWISE_API rw_status rw_subgroup(rw_group* group, const int* ranks, int count, double timeout,
                                   rw_group** part);
/** Collective among the ranks that are left. Makes a group of those. */
RANKWISE_API rw_status rw_shrink(rw_group* group, double timeout, rw_group** smaller);
/** Collective. Makes a group with the newcomers that wait, or gives NULL if there are none. */
RANKWISE_API rw_status rw_grow(rw_group* group, double timeout, rw_group** larger);

/* Collectives. `count` is the number of elements in one rank's part. Where only one rank reads or
   writes a buffer, the others may pass NULL for it. */

RANKWISE_API rw_status rw_barrier(rw_group* group, rw_work** work);
RANKWISE_API rw_status rw_broadcast(rw_group* group, void* x, size_t count, rw_dtype dtype, int src,
                                    rw_work** work);
RANKWISE_API rw_status rw_all_reduce(rw_group* group, const void* x, void* out, size_t count,
                                     rw_dtype dtype, rw_op op, rw_work** work);
RANKWISE_API rw_status rw_reduce(rw_group* group, const void* x, void* out, size_t count,
                                 rw_dtype dtype, rw_op op, int dst, rw_work** work);
/** `out` holds a part for each rank. */
RANKWISE_API rw_status rw_all_gather(rw_group* group, const void* x, void* out, size_t count,
                                     rw_dtype dtype, rw_work** work);
RANKWISE_API rw_status rw_gather(rw_group* group, const void* x, void* out, size_t count,
                                 rw_dtype dtype, int dst, rw_work** work);
/** `x` holds a part for each rank. */
RANKWISE_API rw_status rw_scatter(rw_group* group, const void* x, void* out, size_t count,
                                  rw_dtype dtype, int src, rw_work** work);
RANKWISE_API rw_status rw_reduce_scatter(rw_group* group, const void* x, void* out, size_t count,
                                         rw_dtype dtype, rw_op op, rw_work** work);
/** Both hold a part for each rank. */
RANKWISE_API rw_status rw_all_to_all(rw_group* group, const void* x, void* out, size_t count,
                                     rw_dtype dtype, rw_work** work);
/** Rank r gets the reduction over ranks 0 to r, or to r - 1 if `exclusive` is not 0. */
RANKWISE_API rw_status rw_scan(rw_group* group, const void* x, void* out, size_t count,
                               rw_dtype dtype, rw_op op, int exclusive, rw_work** work);

/* Calls whose receivers learn the sizes from the senders */

/** Takes the results of one such call at a time. Part r is from rank r, or else there is just one.
 */
typedef struct rw_parts rw_parts;

/** Makes one that allocates its own memory. Results last until its next call has finished. */
RANKWISE_API rw_status rw_parts_create(rw_parts** parts);
/** Makes one that puts part i at `rooms[i]`. A part that has other than `bytes[i]` is a mismatch.
 */
RANKWISE_API rw_status rw_parts_create_in(void* const* rooms, const size_t* bytes, int count,
                                          rw_parts** parts);
/** Returns a part, and sets `*bytes` to its size. For a part that did not come they are NULL and 0.
 */
RANKWISE_API void* rw_parts_get(const rw_parts* parts, int index, size_t* bytes);
RANKWISE_API void rw_parts_free(rw_parts* parts);

RANKWISE_API rw_status rw_all_gather_v(rw_group* group, const void* x, size_t count, rw_dtype dtype,
                                       rw_parts* into, rw_work** work);
RANKWISE_API rw_status rw_gather_v(rw_group* group, const void* x, size_t count, rw_dtype dtype,
                                   int dst, rw_parts* into, rw_work** work);
/** Rank r gets the `counts[r]` elements at `xs[r]`. */
RANKWISE_API rw_status rw_scatter_v(rw_group* group, const void* const* xs, const size_t* counts,
                                    rw_dtype dtype, int src, rw_parts* into, rw_work** work);
RANKWISE_API rw_status rw_all_to_all_v(rw_group* group, const void* const* xs, const size_t* counts,
                                       rw_dtype dtype, rw_parts* into, rw_work** work);

/** An object is a string of bytes. These pair with the calls of the same names in C++ and Python.
 */
RANKWISE_API rw_status rw_broadcast_object(rw_group* group, const void* object, size_t bytes,
                                           int src, rw_parts* into, rw_work** work);
RANKWISE_API rw_status rw_all_gather_object(rw_group* group, const void* object, size_t bytes,
                                            rw_parts* into, rw_work** work);
RANKWISE_API rw_status rw_gather_object(rw_group* group, const void* object, size_t bytes, int dst,
                                        rw_parts* into, rw_work** work);
RANKWISE_API rw_status rw_scatter_object(rw_group* group, const void* const* objects,
                                         const size_t* bytes, int src, rw_parts* into,
                                         rw_work** work);

/* Messages. `sender` may be NULL. A receive that only starts leaves it to rw_wait(). */

RANKWISE_API rw_status rw_send(rw_group* group, const void* x, size_t count, rw_dtype dtype,
                               int dst, int64_t tag, rw_work** work);
RANKWISE_API rw_status rw_recv(rw_group* group, void* x, size_t count, rw_dtype dtype, int src,
                               int64_t tag, int* sender, rw_work** work);
/** Receives a message of any length. */
RANKWISE_API rw_status rw_recv_v(rw_group* group, rw_dtype dtype, int src, int64_t tag,
                                 rw_parts* into, int* sender, rw_work** work);
RANKWISE_API rw_status rw_send_object(rw_group* group, const void* object, size_t bytes, int dst,
                                      int64_t tag, rw_work** work);
RANKWISE_API rw_status rw_recv_object(rw_group* group, int src, int64_t tag, rw_parts* into,
                                      int* sender, rw_work** work);
/** Sends `x` while it receives into `out`. Either peer may be RW_NO_PEER. */
RANKWISE_API rw_status rw_sendrecv(rw_group* group, const void* x, size_t count, int dst, void* out,
                                   size_t out_count, int src, rw_dtype dtype, int64_t tag,
                                   int* sender);

/** Start from RW_MESSAGE_INIT. It can grow as rw_options can. */
typedef struct rw_message {
  size_t struct_size;
  size_t count;
  rw_dtype dtype;
  int source; /**< It is RW_NO_PEER if no message waits. */
  int is_object;
} rw_message;
#define RW_MESSAGE_INIT \
  { sizeof(rw_message), 0, 0, RW_NO_PEER, 0 }

/** Describes a message, and leaves it for the next receive. It waits for one unless `wait` is 0. */
RANKWISE_API rw_status rw_probe(rw_group* group, int src, int64_t tag, int wait,
                                rw_message* message);

/* Calls in flight */

/** Returns the call's own status. After an RW_TIMEOUT for `timeout`, the call goes on. */
RANKWISE_API rw_status rw_wait(rw_work* work, double timeout, int* sender);
/** Sets `*index` to that of a call that has finished. NULL entries are passed over. */
RANKWISE_API rw_status rw_wait_any(rw_work* const* works, int count, double timeout, int* index);
/** Returns 1 if the call has finished, by success or failure, and else 0. */
RANKWISE_API int rw_done(const rw_work* work);
/** Withdraws a receive that neither rw_wait nor rw_wait_any has returned. `*cancelled` says whether
 * it was one. Its buffer must be alive and unchanged even if rw_done has said 1, since a message
 * that has arrived goes from there back to the group. */
RANKWISE_API rw_status rw_cancel(rw_work* work, int* cancelled);
/** Frees a handle, which may be NULL. That does not end the call. */
RANKWISE_API void rw_work_free(rw_work* work);

/* The general form, which adds shapes, GPU buffers and a timeout */

typedef enum rw_kind {
  RW_BARRIER,
  RW_BROADCAST,
  RW_ALL_REDUCE,
  RW_REDUCE,
  RW_ALL_GATHER,
  RW_GATHER,
  RW_SCATTER,
  RW_REDUCE_SCATTER,
  RW_ALL_TO_ALL,
  RW_SCAN,
  RW_EXCLUSIVE_SCAN,
  RW_SEND,
  RW_RECV
} rw_kind;

/** Describes a call as rankwise::Op does. Start from RW_CALL_INIT. It can grow as rw_options can.
 */
typedef struct rw_call {
  size_t struct_size;
  const void* input;
  void* output;
  size_t input_count; /**< These count the elements of the whole buffer. */
  size_t output_count;
  const int64_t* input_shape; /**< Without dimensions, a buffer is flat. */
  const int64_t* output_shape;
  int input_ndim;
  int output_ndim;
  rw_dtype dtype;
  int64_t tag;
  double timeout; /**< Limits each wait of this call in place of the group's, unless it is 0. */
  void* stream;   /**< The cudaStream_t of buffers on a GPU. */
  int device;     /**< Their GPU, or -1 for host memory. */
  int peer;       /**< The root of a collective, or the other end of a message. */
  rw_kind kind;
  rw_op op;
} rw_call;
#define RW_CALL_INIT                                                                              \
  {                                                                                               \
    sizeof(rw_call), NULL, NULL, 0, 0, NULL, NULL, 0, 0, RW_UINT8, 0, 0, NULL, -1, 0, RW_BARRIER, \
        RW_SUM                                                                                    \
  }

RANKWISE_API rw_status rw_run(rw_group* group, const rw_call* call, int* sender, rw_work** work);
/** The general form of rw_sendrecv(). Either side may be NULL. */
RANKWISE_API rw_status rw_run_sendrecv(rw_group* group, const rw_call* send, const rw_call* receive,
                                       int* sender);

#ifdef __cplusplus
}

namespace rankwise {

class Group;

/// Returns a new C handle to that group, which rw_group_free() frees.
RANKWISE_API rw_group* to_c(const Group& group);
/// Returns the group behind a C handle.
RANKWISE_API const Group& from_c(const rw_group* group);

}  // namespace rankwise
#endif

/* NOLINTEND(modernize-*,readability-identifier-naming,performance-enum-size) */

#endif
