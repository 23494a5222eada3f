// A stand-in for libcuda that runs our real kernels on the CPU, late and out of order.
//
// Each stream is a thread that pauses at random before its operations, so streams overtake each other, and
// memory is read when an operation runs, not when it is enqueued. Device addresses fault on the host. Misuse
// aborts with a message, and so do a leak at a context's end, a stream that waits for a minute, and a call in a
// forked child.
//
// As measured on an H200: while a stream waits for a value, copies on other streams stall and frees block.
// A call that a capture forbids gets the real driver's error, and invalidates the capture.
//
// Other machines:
//   FAKE_CUDA_DEVICES=n               n devices, each with its own primary context and memory
//   FAKE_CUDA_EXCLUSIVE=1             exclusive-process compute mode: a device takes one context at a time
//   FAKE_CUDA_HOST_PAGE_TABLES=1      the GPU uses the host's page tables, as on Grace Hopper
//   FAKE_CUDA_INTEGRATED=1            it also shares the host's memory, and reports MemFree, as on DGX Spark
//   FAKE_CUDA_FULL_PAGE_CACHE=1       that MemFree is under 1 MiB, and falls by a page each time that it is read
//
// Faults:
//   FAKE_CUDA_FAIL=name:n             fails the n-th call of that name
//   FAKE_CUDA_REFUSE=a,b              always refuses any of: stream-memory, page-locking, events
//   FAKE_CUDA_SLOW_LAUNCH=1           cuGraphLaunch returns only when the graph has run, as a very large one does
//   FAKE_CUDA_LOSE_WAITS=1            streams do not wait for events, which a sound test must notice
//   FAKE_CUDA_LOSE_CAPTURED_WAITS=1   a wait for a value is captured with success, but its graph does not wait
//
//   FAKE_CUDA_LOG=file                lists what is destroyed, in order
//
// state.c also exports fakeCuda* functions, with which one process can fail each call in turn. `build` builds it.

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

// The default model would cost a call for each use, in the kernels' inner loops.
__attribute__((tls_model("initial-exec")))
static __thread struct { unsigned x; } blockIdx, threadIdx, blockDim, gridDim;
#define __global__ static
#define __device__
// The threads of a launch run one after the other here, so only the first one waits.
static void dawdle(unsigned long long nanoseconds) {
    if (nanoseconds && blockIdx.x + threadIdx.x == 0) usleep(nanoseconds / 1000);
}
#include "../../src/device/cuda/expand_rows.cu"
#include "../../src/tooling/selftest/read_slots.cu"

// Each part builds on those before it.
#include "state.c"
#include "captures.c"
#include "work.c"
#include "devices.c"
#include "contexts.c"
#include "memory.c"
#include "streams.c"
#include "graphs.c"
