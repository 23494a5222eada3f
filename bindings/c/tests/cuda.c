// The calls that need a GPU, in the test's own context, stream and graph. libcuda is tests/fake_cuda.

#include "check.h"

// From cuda.h. Handles and device addresses are pointers here.
int cuInit(unsigned flags);
int cuCtxCreate_v2(void **context, unsigned flags, int device);
int cuCtxDestroy_v2(void *context);
int cuMemAlloc_v2(void **address, size_t bytes);
int cuMemFree_v2(void *address);
int cuMemcpyHtoD_v2(void *to, const void *from, size_t bytes);
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, void *stream);
int cuStreamCreate(void **stream, unsigned flags);
int cuStreamSynchronize(void *stream);
int cuStreamDestroy_v2(void *stream);
int cuStreamBeginCapture_v2(void *stream, int mode);
int cuStreamEndCapture(void *stream, void **graph);
int cuGraphInstantiateWithFlags(void **executable, void *graph, unsigned long long flags);
int cuGraphLaunch(void *executable, void *stream);
int cuGraphExecDestroy(void *executable);
int cuGraphDestroy(void *graph);
long fakeCudaLiveObjects(void);

#define CUDA(call) CHECK((call) == 0)
enum { LINE = HEADS * STORED, BYTES = COUNT(TOKENS) * LINE };

static void *stream, *on_gpu;

static const char *download(const void *from, size_t bytes) {
    static _Alignas(8) char copy[BYTES];
    CUDA(cuMemcpyDtoHAsync_v2(copy, from, bytes, stream));
    CUDA(cuStreamSynchronize(stream));
    return copy;
}

static void rows(const understage_engine *engine) {
    SIZED(understage_gather_request, request, .sequences = &PROMPT, .sequence_count = 1, .dtype = UNDERSTAGE_RAW,
          .tables = (size_t[]){0}, .table_count = 1, .out = on_gpu, .out_bytes = BYTES, .flags = UNDERSTAGE_OUT_ON_GPU);
    OK(understage_gather(engine, &request));
    CHECK(are_stored_rows(download(on_gpu, BYTES), LINE, 0, &PROMPT));

    uint64_t ticket;
    request.tables = (size_t[]){1}, request.flags |= UNDERSTAGE_ON_STREAM, request.stream = stream;
    OK(understage_submit_gather(engine, &request, &ticket));
    OK(understage_wait_for(engine, ticket, UNDERSTAGE_FOREVER, NULL));
    CHECK(are_stored_rows(download(on_gpu, BYTES), LINE, 1, &PROMPT));

    SIZED(understage_rows_request, by_id, .ids = (uint64_t[]){42}, .id_count = 1, .dtype = UNDERSTAGE_RAW,
          .out = on_gpu, .out_bytes = BYTES, .flags = request.flags, .stream = stream);
    OK(understage_rows(engine, &by_id));
    CHECK(is_stored_row(download(on_gpu, STORED), 0, 42));
}

static void leases(const understage_engine *engine) {
    for (uint32_t round = 0; round < 8; round++) {
        uint32_t ids[] = {4 * round + 3, 4 * round, 4 * round + 1, 4 * round + 2};
        understage_lease *lease;
        SIZED(understage_acquire_request, request, .layer = 7, .ids = ids, .id_count = COUNT(ids));
        SIZED(understage_lease_info, info);
        OK(understage_acquire_on(engine, &request, on_gpu, COUNT(ids), stream, &lease));
        OK(understage_lease_describe(lease, &info));
        CHECK(!memcmp(download(on_gpu, sizeof ids), info.slots, sizeof ids));
        understage_memory plane;
        OK(understage_lease_plane(lease, info.slots[0], 1, &plane));
        CHECK(is_stored_plane(download(plane.address, plane.bytes), 7, 1, ids[0]));
        if (round % 2) understage_lease_free(lease);
        else OK(understage_lease_release_on(lease, stream));

        ids[2] = EXPERTS;
        FAILS(REQUEST, "no expert 32", understage_acquire_on(engine, &request, on_gpu, COUNT(ids), stream, &lease));
        CHECK(!lease && !memcmp(download(on_gpu, sizeof ids), (int32_t[COUNT(ids)]){0}, sizeof ids));
    }
}

static const char *replay(void *executable) {
    CUDA(cuGraphLaunch(executable, stream));
    return download(on_gpu, BYTES);
}

static void graph_gate(const understage_engine *engine, uint64_t flags) {
    static const char ZEROS[BYTES];
    understage_gate *gate;
    void *graph, *executable, *sampled;
    SIZED(understage_gate_options, options, .table = 1, .max_tokens = COUNT(TOKENS), .dtype = UNDERSTAGE_RAW,
          .timeout_us = 60000000, .flags = flags);
    SIZED(understage_gate_info, info);
    OK(understage_gate_new(engine, &options, &gate));
    OK(understage_gate_describe(gate, &info));
    CHECK(info.waits_on_gpu == !flags);
    FAILS(REQUEST, "has 8 bytes", understage_gate_record(gate, stream, on_gpu, 8, COUNT(TOKENS), 0));
    CUDA(cuStreamBeginCapture_v2(stream, 0));
    OK(understage_gate_record(gate, stream, on_gpu, BYTES, COUNT(TOKENS), 0));
    CUDA(cuStreamEndCapture(stream, &graph));
    CUDA(cuGraphInstantiateWithFlags(&executable, graph, 0));

    SIZED(understage_gate_step, step, .sequences = &PROMPT, .sequence_count = 1);
    OK(understage_gate_submit(gate, stream, &step));
    CHECK(are_stored_rows(replay(executable), LINE, 1, &PROMPT));
    OK(understage_gate_check(gate));

    understage_sequence last = {TOKENS, 4, TOKENS + 4, 1, NULL}, unknown = {TOKENS, 4, TOKENS, 1, NULL};
    CUDA(cuMemAlloc_v2(&sampled, sizeof *TOKENS));
    CUDA(cuMemcpyHtoD_v2(sampled, last.tokens, sizeof *TOKENS));
    CUDA(cuMemcpyDtoHAsync_v2(info.late_tokens, sampled, sizeof *TOKENS, stream));
    step.sequences = &unknown, step.flags = UNDERSTAGE_LATE_TOKENS;
    OK(understage_gate_submit(gate, stream, &step));
    const char *got = replay(executable);
    CHECK(are_stored_rows(got, LINE, 1, &last) && !memcmp(got + LINE, ZEROS, BYTES - LINE));
    CUDA(cuMemFree_v2(sampled));

    understage_cancel_token *token;
    OK(understage_cancel_token_new(&token));
    OK(understage_cancel(token));
    step.flags = 0, step.cancel = token;
    OK(understage_gate_submit(gate, stream, &step));
    got = replay(executable);
    for (size_t at = 0; at < BYTES; at++) CHECK((unsigned char)got[at] == 0xFF);
    FAILS(CANCELLED, "cancelled", understage_gate_check(gate));
    OK(understage_gate_check(gate));
    understage_cancel_token_free(token);

    CUDA(cuGraphExecDestroy(executable));
    CUDA(cuGraphDestroy(graph));
    OK(understage_gate_free(gate));

    options.heads = (size_t[]){HEADS}, options.head_count = 1;
    FAILS(REQUEST, "no head 24", understage_gate_new(engine, &options, &gate));
}

void test_cuda(void) {
    understage_engine *engine;
    SIZED(understage_options, options, .config_toml = "device = 'cuda:7'");
    FAILS(DEVICE, "cuda:7", understage_engine_open(model, &options, &engine));

    CUDA(cuInit(0));
    CUDA(cuCtxCreate_v2(&options.cuda_context, 0, 0));
    CUDA(cuStreamCreate(&stream, 0));
    CUDA(cuMemAlloc_v2(&on_gpu, BYTES));
    options.config_toml = WITH_EXPERTS "device = 'cuda'";
    OK(understage_engine_open(model, &options, &engine));
    rows(engine);
    leases(engine);
    graph_gate(engine, 0);
    graph_gate(engine, UNDERSTAGE_FILL_BEFORE_LAUNCH);
    OK(understage_engine_free(engine));
    CUDA(cuMemFree_v2(on_gpu));
    CUDA(cuStreamDestroy_v2(stream));
    CUDA(cuCtxDestroy_v2(options.cuda_context));
    CHECK(fakeCudaLiveObjects() == 0);
}
