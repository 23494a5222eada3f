// A stand-in for libcuda that runs our real kernel on the CPU, late and out of order.
//
// Each stream is a thread that pauses at random before every operation, so streams overtake each
// other, and memory is read when an operation runs, not when it is enqueued. Device addresses fault
// on the host. Any misuse aborts with a message, and so does a leak at the last context release.
//
// FAKE_CUDA_FAIL=name:n fails the n-th call of that name. FAKE_CUDA_LOG=file lists what is
// destroyed, in order.

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static __thread struct { unsigned x; } blockIdx, threadIdx, blockDim;
#define __global__ static
#define __device__
#include "../../src/device/cuda/expand_rows.cu"

enum { SUCCESS = 0, NOT_READY = 600, UNKNOWN = 999 };
#define DEVICE_TAG (1ull << 62)
#define MAPPED_TAG (1ull << 61)

typedef struct Range { char *start; size_t len; int on_device, uses; struct Range *next; } Range;
typedef struct { int pending; } Event;
typedef struct Op {
    enum { COPY, FILL, LAUNCH, RECORD } kind;
    void *to; const void *from; size_t len; int byte;
    ExpandArguments arguments; unsigned blocks, threads;
    Event *event;
    Range *ranges[4];
    struct Op *next;
} Op;
typedef struct { pthread_t thread; Op *head, *tail; int closing; unsigned seed; } Stream;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static Range *ranges;
static int retains, handles, streams_made, calls;
static __thread int contexts;

static void require(int holds, const char *fault) {
    if (!holds) {
        fprintf(stderr, "fake CUDA: %s\n", fault);
        abort();
    }
}

static int injected(const char *name) {
    const char *wanted = getenv("FAKE_CUDA_FAIL");
    size_t len = strlen(name);
    return wanted && !strncmp(wanted, name, len) && wanted[len] == ':' && ++calls == atoi(wanted + len + 1);
}

static void unlock(int *unused) { (void)unused; pthread_mutex_unlock(&lock); }
#define LOCKED int held __attribute__((cleanup(unlock))) = pthread_mutex_lock(&lock)
#define CALL LOCKED; if (injected(__func__)) return UNKNOWN
#define IN_CONTEXT require(contexts > 0, "no context is current"); CALL

static int destroyed(const char *what) {
    const char *path = getenv("FAKE_CUDA_LOG");
    FILE *log = path ? fopen(path, "a") : NULL;
    if (log) {
        fprintf(log, "%s\n", what);
        fclose(log);
    }
    return SUCCESS;
}

static void add_range(char *start, size_t len, int on_device) {
    Range *range = malloc(sizeof *range);
    *range = (Range){start, len, on_device, 0, ranges};
    ranges = range;
}

static void remove_range(char *start, int on_device) {
    Range **link = &ranges;
    while (*link && ((*link)->start != start || (*link)->on_device != on_device)) link = &(*link)->next;
    Range *range = *link;
    require(range != NULL, "memory is released twice");
    require(range->uses == 0, "memory is released while a stream uses it");
    *link = range->next;
    free(range);
}

static Range *use(const char *start, size_t len, int on_device) {
    for (Range *range = ranges; range; range = range->next)
        if (range->on_device == on_device && start >= range->start && start + len <= range->start + range->len) {
            range->uses++;
            return range;
        }
    return NULL;
}

static void *on_device(uint64_t address, size_t len, Range **range) {
    int mapped = (address & MAPPED_TAG) != 0;
    char *start = (char *)(address ^ (mapped ? MAPPED_TAG : DEVICE_TAG));
    *range = use(start, len, !mapped);
    require(*range != NULL, "a device access is out of bounds");
    return start;
}

static void run(Op *op) {
    if (op->kind == COPY) memcpy(op->to, op->from, op->len);
    if (op->kind == FILL) memset(op->to, op->byte, op->len);
    if (op->kind != LAUNCH) return;
    for (blockDim.x = op->threads, blockIdx.x = 0; blockIdx.x < op->blocks; blockIdx.x++) {
        ExpandArguments a = op->arguments;
        const char *row_end = (const char *)a.staged + (a.index[blockIdx.x] + 1ull) * a.row_bytes;
        require(a.index[blockIdx.x] == BLANK_ROW || row_end <= op->ranges[0]->start + op->ranges[0]->len, "a row is out of bounds");
        for (threadIdx.x = 0; threadIdx.x < op->threads; threadIdx.x++) expand_rows(a);
    }
}

static void *serve(void *argument) {
    Stream *stream = argument;
    LOCKED;
    for (;;) {
        while (!stream->head && !stream->closing) pthread_cond_wait(&changed, &lock);
        Op *op = stream->head;
        if (!op) return NULL;
        pthread_mutex_unlock(&lock);
        if (rand_r(&stream->seed) % 4 == 0) usleep(rand_r(&stream->seed) % 400);
        run(op);
        pthread_mutex_lock(&lock);
        for (int i = 0; i < 4; i++)
            if (op->ranges[i]) op->ranges[i]->uses--;
        if (op->kind == RECORD) op->event->pending = 0;
        stream->head = op->next;
        free(op);
        pthread_cond_broadcast(&changed);
    }
}

static int enqueue(Stream *stream, Op op) {
    require(stream != NULL, "the default stream is used");
    Op *queued = malloc(sizeof op);
    *queued = op;
    if (stream->head) stream->tail->next = queued; else stream->head = queued;
    stream->tail = queued;
    pthread_cond_broadcast(&changed);
    return SUCCESS;
}

static void drain(Stream *stream) {
    while (stream->head) pthread_cond_wait(&changed, &lock);
}

int cuGetErrorName(int status, const char **name) { (void)status; *name = "CUDA_ERROR_UNKNOWN"; return SUCCESS; }
int cuInit(unsigned flags) { (void)flags; CALL; return SUCCESS; }
int cuDeviceGetCount(int *count) { CALL; *count = 1; return SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { CALL; *device = ordinal; return SUCCESS; }
int cuDeviceGetPCIBusId(char *text, int len, int device) { CALL; snprintf(text, len, "0000:FE:%02X.0", device); return SUCCESS; }
int cuDevicePrimaryCtxRetain(void **context, int device) { (void)device; CALL; retains++; *context = &retains; return SUCCESS; }
int cuCtxPushCurrent_v2(void *context) { require(context == &retains, "a bad context is pushed"); contexts++; return SUCCESS; }
int cuCtxPopCurrent_v2(void **context) { require(contexts-- > 0, "no context to pop"); *context = &retains; return SUCCESS; }
int cuMemGetInfo_v2(size_t *left, size_t *total) { IN_CONTEXT; *left = *total = 4ull << 30; return SUCCESS; }

int cuDevicePrimaryCtxRelease_v2(int device) {
    (void)device;
    LOCKED;
    require(retains-- > 0, "the context is released twice");
    require(retains > 0 || (!ranges && !handles), "something outlives the context");
    return destroyed("context");
}

int cuMemAlloc_v2(uint64_t *address, size_t len) {
    IN_CONTEXT;
    require(len > 0, "an allocation is empty");
    char *start = malloc(len);
    // Dirty, but not all of it: that would count against the tests' resident memory.
    memset(start, 0xA5, len < 4096 ? len : 4096);
    add_range(start, len, 1);
    *address = (uint64_t)start ^ DEVICE_TAG;
    return SUCCESS;
}

int cuMemFree_v2(uint64_t address) {
    IN_CONTEXT;
    remove_range((char *)(address ^ DEVICE_TAG), 1);
    free((char *)(address ^ DEVICE_TAG));
    return destroyed("memory");
}

int cuMemHostRegister_v2(char *start, size_t len, unsigned flags) { (void)flags; IN_CONTEXT; add_range(start, len, 0); return SUCCESS; }
int cuMemHostGetDevicePointer_v2(uint64_t *address, char *start, unsigned flags) { (void)flags; IN_CONTEXT; *address = (uint64_t)start ^ MAPPED_TAG; return SUCCESS; }
int cuMemHostUnregister(char *start) { IN_CONTEXT; remove_range(start, 0); return destroyed("pin"); }

int cuMemsetD8Async(uint64_t address, unsigned char byte, size_t len, Stream *stream) {
    IN_CONTEXT;
    Op op = {.kind = FILL, .len = len, .byte = byte};
    op.to = on_device(address, len, &op.ranges[0]);
    return enqueue(stream, op);
}

int cuMemcpyHtoDAsync_v2(uint64_t to, const void *from, size_t len, Stream *stream) {
    IN_CONTEXT;
    Op op = {.kind = COPY, .from = from, .len = len, .ranges[1] = use(from, len, 0)};
    require(op.ranges[1] || len == 512 || len == 131072, "only decoding tables may come from pageable memory");
    op.to = on_device(to, len, &op.ranges[0]);
    return enqueue(stream, op);
}

int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t len, Stream *stream) {
    IN_CONTEXT;
    Op op = {.kind = COPY, .to = to, .len = len};
    op.from = on_device(from, len, &op.ranges[0]);
    return enqueue(stream, op);
}

int cuLaunchKernel(void *kernel, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned block_y,
                   unsigned block_z, unsigned shared, Stream *stream, void **parameters, void **extra) {
    IN_CONTEXT;
    require(kernel == &handles && blocks > 0 && grid_y * grid_z * block_y * block_z == 1 && !shared && !extra, "a bad launch");
    Op op = {.kind = LAUNCH, .arguments = *(ExpandArguments *)parameters[0], .blocks = blocks, .threads = threads};
    ExpandArguments *a = &op.arguments;
    require((uint64_t)a->index % 4 == 0 && ((uint64_t)a->out | a->stride) % a->value_bytes == 0, "a misaligned access");
    size_t out_len = (blocks / a->heads - 1) * a->stride + (size_t)a->heads * a->width * a->value_bytes;
    size_t values_len = a->codec == CODEC_FP8_BLOCKS ? 131072 : a->codec == CODEC_FP8 ? 512 : 0;
    a->staged = on_device((uint64_t)a->staged, 0, &op.ranges[0]);
    a->index = on_device((uint64_t)a->index, 4 * (size_t)blocks, &op.ranges[1]);
    a->values = on_device((uint64_t)a->values, values_len, &op.ranges[2]);
    a->out = on_device((uint64_t)a->out, out_len, &op.ranges[3]);
    return enqueue(stream, op);
}

int cuStreamCreate(Stream **stream, unsigned flags) {
    (void)flags;
    IN_CONTEXT;
    *stream = calloc(1, sizeof **stream);
    (*stream)->seed = ++streams_made;
    handles++;
    return pthread_create(&(*stream)->thread, NULL, serve, *stream);
}

int cuStreamSynchronize(Stream *stream) {
    LOCKED;
    drain(stream);
    return injected(__func__) ? UNKNOWN : SUCCESS;
}

int cuStreamDestroy_v2(Stream *stream) {
    {
        IN_CONTEXT;
        require(!stream->head, "a busy stream is destroyed");
        stream->closing = 1;
        handles--;
        pthread_cond_broadcast(&changed);
    }
    pthread_join(stream->thread, NULL);
    free(stream);
    return destroyed("stream");
}

int cuEventCreate(Event **event, unsigned flags) { (void)flags; IN_CONTEXT; *event = calloc(1, sizeof **event); handles++; return SUCCESS; }
int cuEventQuery(Event *event) { IN_CONTEXT; return event->pending ? NOT_READY : SUCCESS; }

int cuEventRecord(Event *event, Stream *stream) {
    IN_CONTEXT;
    require(!event->pending, "a pending event is recorded again");
    event->pending = 1;
    return enqueue(stream, (Op){.kind = RECORD, .event = event});
}

int cuEventDestroy_v2(Event *event) {
    IN_CONTEXT;
    require(!event->pending, "a pending event is destroyed");
    free(event);
    handles--;
    return destroyed("event");
}

int cuModuleLoadData(void **module, const char *ptx) {
    IN_CONTEXT;
    require(strstr(ptx, ".entry expand_rows") != NULL, "the PTX lacks the kernel");
    *module = &handles;
    handles++;
    return SUCCESS;
}

int cuModuleGetFunction(void **kernel, void *module, const char *name) {
    IN_CONTEXT;
    require(!strcmp(name, "expand_rows"), "an unknown kernel is asked for");
    *kernel = module;
    return SUCCESS;
}

int cuModuleUnload(void *module) { (void)module; IN_CONTEXT; handles--; return destroyed("module"); }
