// The driver's objects, the rules that every call obeys, and the injection of faults.

enum {
    SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, DEVICE_UNAVAILABLE = 46, INVALID_DEVICE = 101,
    ILLEGAL_STATE = 401, NOT_READY = 600, NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901,
    CAPTURE_ISOLATION = 905, CAPTURE_IMPLICIT = 906, CAPTURED_EVENT = 907, CAPTURE_WRONG_THREAD = 908, UNKNOWN = 999
};
enum { MODE_GLOBAL, MODE_THREAD_LOCAL, MODE_RELAXED };
#define MAX_DEVICES 8
#define DEVICE_TAG (1ull << 62)
#define MAPPED_TAG (1ull << 61)

typedef struct Context Context;
typedef struct Stream Stream;
typedef struct Graph Graph;
typedef struct Range { char *start; size_t len; int on_device, uses; Context *context; struct Range *next; } Range;
// Passed once the stream has done that many operations.
typedef struct { Stream *stream; uint64_t count; } Point;
// Handles are never freed, so that a use after their destruction is seen.
typedef struct { Context *context; int alive; } Handle;
// `capture` is set if it was last recorded in one.
typedef struct { Handle handle; Point point; Graph *capture; } Event;
typedef struct { Handle handle; const char *kernel; } Module;

typedef struct Op {
    enum { COPY, FILL, EXPAND, READ_SLOTS, AWAIT_POINT, AWAIT_VALUE, WRITE_VALUE, START_GRAPH } kind;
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
    Range *ranges[6];
    struct Op *next;
} Op;
typedef struct { Op *head, *tail; } Ops;
struct Graph { Handle handle; Ops ops; };

struct Stream {
    Handle handle;
    Ops queue;
    uint64_t enqueued, done;
    // A blocking stream takes turns with the default one.
    int is_blocking, is_held;
    unsigned seed;
    pthread_cond_t has_work;
    Graph *capture;
    int capture_mode, is_invalidated;
    pthread_t capturer;
    Stream *next;
};
struct Context { int device, references, objects; Stream *default_stream; };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t progressed = PTHREAD_COND_INITIALIZER;
static Range *ranges;
// Those whose thread runs.
static Stream *streams;
static Context primaries[MAX_DEVICES];
static int live_contexts[MAX_DEVICES];
// The one that called cuInit, or 0.
static pid_t process;
static int loses_captured_waits, are_graphs_paused;
static long live_objects, named_calls, calls_until_fault;
static uint64_t gathers_run;
static char call_to_fail[64];
static __thread Context *context_stack[64];
static __thread int context_depth, thread_capture_mode;

static void require_in(const char *call, int holds, const char *fault) {
    if (!holds) {
        fprintf(stderr, "fake CUDA: %s: %s\n", call, fault);
        abort();
    }
}
#define require(holds, fault) require_in(__func__, (holds) != 0, fault)

static int is_forked(void) { return process && process != getpid(); }

static void unlock(int *unused) { (void)unused; pthread_mutex_unlock(&lock); }
#define LOCKED require(!is_forked(), "the driver is called in a forked child"); \
    int held __attribute__((cleanup(unlock))) = pthread_mutex_lock(&lock)

static int is_injected(const char *name) {
    if (calls_until_fault > 0 && !strcmp(name, call_to_fail) && --calls_until_fault == 0) return 1;
    const char *wanted = getenv("FAKE_CUDA_FAIL");
    size_t len = strlen(name);
    return wanted && !strncmp(wanted, name, len) && wanted[len] == ':' && ++named_calls == atol(wanted + len + 1);
}

static int is_set(const char *variable) { return getenv(variable) != NULL; }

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
#define CALL LOCKED; require(process, "cuInit has not been called"); if (OUTCOME) return UNKNOWN
#define IN_CONTEXT CALL; CURRENT
#define TRY(call) do { int refusal = (call); if (refusal) return refusal; } while (0)

static const char *error_name(int status) {
    switch (status) {
    case INVALID_VALUE: return "CUDA_ERROR_INVALID_VALUE";
    case OUT_OF_MEMORY: return "CUDA_ERROR_OUT_OF_MEMORY";
    case NOT_INITIALIZED: return "CUDA_ERROR_NOT_INITIALIZED";
    case DEVICE_UNAVAILABLE: return "CUDA_ERROR_DEVICE_UNAVAILABLE";
    case INVALID_DEVICE: return "CUDA_ERROR_INVALID_DEVICE";
    case ILLEGAL_STATE: return "CUDA_ERROR_ILLEGAL_STATE";
    case NOT_SUPPORTED: return "CUDA_ERROR_NOT_SUPPORTED";
    case CAPTURE_UNSUPPORTED: return "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED";
    case CAPTURE_INVALIDATED: return "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED";
    case CAPTURE_ISOLATION: return "CUDA_ERROR_STREAM_CAPTURE_ISOLATION";
    case CAPTURE_IMPLICIT: return "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT";
    case CAPTURED_EVENT: return "CUDA_ERROR_CAPTURED_EVENT";
    case CAPTURE_WRONG_THREAD: return "CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD";
    default: return "CUDA_ERROR_UNKNOWN";
    }
}

int cuGetErrorName(int status, const char **name) { *name = error_name(status); return SUCCESS; }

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

// Fails the n-th call of that name from now. Calls that only read or change the thread's own state never fail,
// as the real ones cannot while their context lives.
void fakeCudaFailCall(const char *name, long n) {
    LOCKED;
    snprintf(call_to_fail, sizeof call_to_fail, "%s", name);
    calls_until_fault = n;
}
// Withdraws that fault, and says whether it had happened.
long fakeCudaEndFault(void) {
    LOCKED;
    long has_happened = calls_until_fault == 0;
    calls_until_fault = 0;
    return has_happened;
}
// As FAKE_CUDA_LOSE_CAPTURED_WAITS, for the captures from now on.
void fakeCudaLoseCapturedWaits(void) { LOCKED; loses_captured_waits = 1; }
// While graphs are paused, those that are launched do not start.
void fakeCudaPauseGraphs(int pause) { LOCKED; are_graphs_paused = pause; pthread_cond_broadcast(&progressed); }
// Allocations, registrations, streams, events, modules, graphs and references to contexts.
long fakeCudaLiveObjects(void) { LOCKED; return live_objects; }
// Streams that sit in a wait for a value.
long fakeCudaHeldStreams(void) {
    LOCKED;
    long count = 0;
    for (Stream *stream = streams; stream; stream = stream->next) count += stream->is_held;
    return count;
}
