// A stand-in for libcuda that runs our real kernels on the CPU, late and out of order.
//
// Each stream is a thread that pauses at random before its operations, so streams overtake each other, and
// memory is read when an operation runs, not when it is enqueued. Device addresses fault on the host. Misuse
// aborts with a message, and so do a leak at a context's end and a stream that waits for a minute.
//
// As measured on an H200: while a stream waits for a value, copies on other streams stall and frees block.
//
//   FAKE_CUDA_FAIL=name:n     fails the n-th call of that name
//   FAKE_CUDA_REFUSE=a,b      always refuses any of: stream-memory, page-locking, events
//   FAKE_CUDA_SLOW_LAUNCH=1   cuGraphLaunch returns only when the graph has run, as a very large one does
//   FAKE_CUDA_LOSE_WAITS=1    streams do not wait for events, which a sound test must notice
//   FAKE_CUDA_LOG=file        lists what is destroyed, in order
//
// state.c also exports fakeCuda* functions, with which one process can fail each call in turn.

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
#include "work.c"
#include "contexts.c"
#include "memory.c"
#include "streams.c"
#include "graphs.c"
