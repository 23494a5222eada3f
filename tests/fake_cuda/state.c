// The driver's objects, the rules that every call obeys, and the injection of faults.

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_READY = 600, NOT_SUPPORTED = 801, UNKNOWN = 999 };
enum { MODE_GLOBAL, MODE_THREAD_LOCAL, MODE_RELAXED };
#define DEVICE_TAG (1ull << 62)
#define MAPPED_TAG (1ull << 61)

typedef struct Context Context;
typedef struct Stream Stream;
typedef struct Range { char *start; size_t len; int on_device, uses; Context *context; struct Range *next; } Range;
// Passed once the stream has done that many operations.
typedef struct { Stream *stream; uint64_t count; } Point;
// Handles are never freed, so that a use after their destruction is seen.
typedef struct { Context *context; int alive; } Handle;
typedef struct { Handle handle; Point point; } Event;
typedef struct { Handle handle; const char *kernel; } Module;

typedef struct Op {
    enum { COPY, FILL, EXPAND, READ_SLOTS, AWAIT_POINT, AWAIT_VALUE, WRITE_VALUE } kind;
    // Device addresses, or host addresses with no tag. `bind` turns them into pointers.
    uint64_t to, from;
    size_t len;
    uint64_t word;
    // The value of `gathers_run` when it was enqueued.
    uint64_t gathers_before;
    unsigned flags, blocks, threads;
    union { ExpandArguments expand; ReadArguments read; Point point; };
    Module *module;
    void *snapshot;
    Range *ranges[5];
    struct Op *next;
} Op;
typedef struct { Op *head, *tail; } Ops;
typedef struct { Handle handle; Ops ops; } Graph;

struct Stream {
    Handle handle;
    Ops queue;
    uint64_t enqueued, done;
    // A blocking stream takes turns with the default one.
    int is_blocking, is_held;
    unsigned seed;
    pthread_cond_t has_work;
    Graph *capture;
    int capture_mode;
    pthread_t capturer;
    Stream *next;
};
struct Context { int references, objects; Stream *default_stream; };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t progressed = PTHREAD_COND_INITIALIZER;
static Range *ranges;
// Those whose thread runs.
static Stream *streams;
static Context primary;
static int is_initialised;
static long live_objects, named_calls, calls_until_fault;
static uint64_t gathers_run;
static const char *failed_call;
static __thread Context *context_stack[64];
static __thread int context_depth, thread_capture_mode;

static void require_in(const char *call, int holds, const char *fault) {
    if (!holds) {
        fprintf(stderr, "fake CUDA: %s: %s\n", call, fault);
        abort();
    }
}
#define require(holds, fault) require_in(__func__, (holds) != 0, fault)

static void unlock(int *unused) { (void)unused; pthread_mutex_unlock(&lock); }
#define LOCKED int held __attribute__((cleanup(unlock))) = pthread_mutex_lock(&lock)

static int is_injected(const char *name) {
    if (calls_until_fault > 0 && --calls_until_fault == 0) {
        failed_call = name;
        return 1;
    }
    const char *wanted = getenv("FAKE_CUDA_FAIL");
    size_t len = strlen(name);
    return wanted && !strncmp(wanted, name, len) && wanted[len] == ':' && ++named_calls == atol(wanted + len + 1);
}

static int refuses(const char *feature) {
    const char *refused = getenv("FAKE_CUDA_REFUSE");
    return refused && strstr(refused, feature);
}

static Context *current_in(const char *call) {
    require_in(call, context_depth > 0, "no context is current");
    require_in(call, context_stack[context_depth - 1]->references > 0, "the current context is destroyed");
    return context_stack[context_depth - 1];
}
#define CURRENT current_in(__func__)

// A call fails before it does anything. A release or a wait does its work first, as when the real driver
// reports an earlier fault through it.
#define OUTCOME (is_injected(__func__) ? UNKNOWN : SUCCESS)
#define CALL LOCKED; require(is_initialised, "cuInit has not been called"); if (OUTCOME) return UNKNOWN
#define IN_CONTEXT CALL; CURRENT

// For the calls that the real driver forbids while a graph is being captured, by the thread's mode.
static void spare_captures_in(const char *call) {
    for (Stream *stream = streams; stream && thread_capture_mode != MODE_RELAXED; stream = stream->next) {
        if (!stream->capture) continue;
        int spoils = pthread_equal(stream->capturer, pthread_self())
            ? stream->capture_mode != MODE_RELAXED
            : stream->capture_mode == MODE_GLOBAL && thread_capture_mode == MODE_GLOBAL;
        require_in(call, !spoils, "this call spoils a capture");
    }
}
#define SPARE_CAPTURES spare_captures_in(__func__)

static void count_objects(Context *context, int change) {
    context->objects += change;
    live_objects += change;
}

static void *new_handle(Context *context, size_t size) {
    Handle *handle = calloc(1, size);
    *handle = (Handle){context, 1};
    count_objects(context, 1);
    return handle;
}

static void check_handle_in(const char *call, const Handle *handle) {
    require_in(call, handle && handle->alive, "the handle is null or destroyed");
    require_in(call, handle->context == current_in(call), "the handle belongs to another context");
}
#define CHECK(object) check_handle_in(__func__, (Handle *)(object))

static void log_destroyed(const char *what) {
    const char *path = getenv("FAKE_CUDA_LOG");
    FILE *log = path ? fopen(path, "a") : NULL;
    if (log) {
        fprintf(log, "%s\n", what);
        fclose(log);
    }
}

static void destroy(Handle *handle, const char *what) {
    handle->alive = 0;
    count_objects(handle->context, -1);
    log_destroyed(what);
}

// Fails the n-th call from now, whatever its name, or none if n is 0. Calls that only read or change the
// thread's own state do not count, as the real ones cannot fail while their context lives.
void fakeCudaFailCall(long n) { LOCKED; calls_until_fault = n; failed_call = NULL; }
// The name of the call that this failed, or null.
const char *fakeCudaFailedCall(void) { LOCKED; return failed_call; }
// Allocations, registrations, streams, events, modules, graphs and references to contexts.
long fakeCudaLiveObjects(void) { LOCKED; return live_objects; }
// Streams that sit in a wait for a value.
long fakeCudaHeldStreams(void) {
    LOCKED;
    long count = 0;
    for (Stream *stream = streams; stream; stream = stream->next) count += stream->is_held;
    return count;
}
