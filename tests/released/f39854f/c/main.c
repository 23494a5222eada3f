// The C interface of release f39854f, built with that release's header and linked with today's library.
//
// The argument is the file that ../python/model.py writes. The CUDA calls need a driver, such as the fake one.

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "understage.h"

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "%s:%d: %s (last error: %s)\n", __FILE__, __LINE__, #condition, understage_last_error()); \
            exit(1); \
        } \
    } while (0)
#define OK(call) CHECK((call) == UNDERSTAGE_OK)
#define FAILS(status, call) CHECK((call) == UNDERSTAGE_ERROR_##status && *understage_last_error())
#define SAME(text, wanted) CHECK(strcmp(text, wanted) == 0)
#define COUNT(array) (sizeof(array) / sizeof *(array))

// Declares `name` as a pointer to a size-tagged struct. Bytes that are not zero follow it, so a library that
// reads past the released size misbehaves. FILLED checks that it did not write there.
#define GUARD 0xA5A5A5A5A5A5A5A5u
#define SIZED(type, name, ...) \
    struct { type value; uint64_t guard; } name##_guarded = {{.struct_size = sizeof(type), __VA_ARGS__}, GUARD}; \
    type *name = &name##_guarded.value
#define FILLED(name, call) CHECK((call) == UNDERSTAGE_OK && name##_guarded.guard == GUARD)

// From cuda.h. Handles and device addresses are pointers here.
int cuInit(unsigned flags);
int cuCtxCreate_v2(void **context, unsigned flags, int device);
int cuCtxDestroy_v2(void *context);
int cuMemAlloc_v2(void **address, size_t bytes);
int cuMemFree_v2(void *address);
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, void *stream);
int cuStreamCreate(void **stream, unsigned flags);
int cuStreamSynchronize(void *stream);
int cuStreamDestroy_v2(void *stream);
#define CUDA(call) CHECK((call) == 0)

enum { ROWS = 60, HEADS = 4, WIDTH = 32, EOS = 2, EXPERTS = 8, PLANES = 3, PLANE_BYTES = 1024 };
enum { ROW_BYTES = WIDTH * sizeof(float) };
#define WITH_EXPERTS "experts = { slots = 3, cache_mib = 8 }\nrows.cache_mib = 1\n"

// The step is the last two tokens. The second of its history is masked, and so is hashed as EOS.
static const uint32_t TOKENS[] = {5, 99, 41, 7}, HASHED[] = {5, EOS, 41, 7};
static const understage_sequence STEP = {TOKENS, 2, TOKENS + 2, 2, (const uint8_t[]){1, 0, 1, 1}};
static const size_t TWO_HEADS[] = {3, 0};

static const char *path;
static understage_checkpoint *model;
static understage_cancel_token *cancelled;

// The row that a head reads for token 0 or 1 of the step. EOS hides what precedes it.
static uint64_t row_id(size_t token, size_t head) {
    static const uint64_t SIZES[] = {11, 13, 17, 19}, OFFSETS[] = {0, 11, 24, 41};
    const uint32_t *newest = HASHED + 2 + token;
    uint64_t mix = newest[0] * UINT64_C(1000003) ^ newest[-1] * UINT64_C(7919);
    if (head >= 2) mix ^= (newest[-1] == EOS ? EOS : newest[-2]) * UINT64_C(104729);
    return OFFSETS[head] + mix % SIZES[head];
}

static int is_row(const void *bytes, uint64_t id, uint32_t dtype) {
    size_t size = dtype == UNDERSTAGE_F32 ? 4 : 2;
    for (size_t column = 0; column < WIDTH; column++) {
        float value = (float)((id * 7 + column * 3) % 251);
        // BF16 is the upper half of an f32.
        if (memcmp((const char *)bytes + column * size, (char *)&value + 4 - size, size)) return 0;
    }
    return 1;
}

// Whether these are the f32 rows of TWO_HEADS for the step, with its tokens `stride` bytes apart.
static int is_step(const void *bytes, size_t stride) {
    for (size_t token = 0; token < 2; token++) {
        for (size_t index = 0; index < 2; index++) {
            const char *row = (const char *)bytes + token * stride + index * ROW_BYTES;
            if (!is_row(row, row_id(token, TWO_HEADS[index]), UNDERSTAGE_F32)) return 0;
        }
    }
    return 1;
}

static int is_plane(const void *bytes, uint32_t layer, size_t plane, uint32_t expert, int chunks) {
    size_t start = layer * 31 + plane * 17 + expert * 5 + (chunks ? 100 : 0);
    for (size_t at = 0; at < PLANE_BYTES; at++) {
        if (((const uint8_t *)bytes)[at] != (start + at) % 251) return 0;
    }
    return 1;
}

// Checks every byte of a lease on the host, frees it, and returns a bit for each of its experts.
static unsigned check_and_free(understage_lease *lease, uint32_t layer, int chunks) {
    unsigned experts = 0;
    SIZED(understage_lease_info, info);
    FILLED(info, understage_lease_describe(lease, info));
    for (size_t index = 0; index < info->count; index++) {
        for (size_t plane = 0; plane < PLANES; plane++) {
            understage_memory memory;
            OK(understage_lease_plane(lease, info->slots[index], plane, &memory));
            CHECK(memory.bytes == PLANE_BYTES && is_plane(memory.address, layer, plane, info->ids[index], chunks));
        }
        experts |= 1u << info->ids[index];
    }
    understage_lease_free(lease);
    return experts;
}

static understage_engine *open_engine(const understage_checkpoint *checkpoint, const char *toml) {
    understage_engine *engine;
    SIZED(understage_options, options, .config_toml = toml);
    OK(understage_engine_open(checkpoint, options, &engine));
    return engine;
}

static void checkpoint(void) {
    SIZED(understage_checkpoint_info, info);
    FILLED(info, understage_checkpoint_describe(model, info));
    SAME(info->family, "qwen4exp");
    CHECK(info->table_count == 1 && info->bank_count == 3 && info->external_tensor_count == 10);
    CHECK(info->note_count == 0 && info->requires_direct_io == 0);

    SIZED(understage_table_info, table);
    FILLED(table, understage_checkpoint_table(model, 0, table));
    CHECK(table->layer == 1 && table->vocab_size == 100 && table->rows == ROWS && table->heads == HEADS);
    CHECK(table->width == WIDTH && table->stored_row_bytes == 2 * WIDTH && table->history == 2);
    SAME(table->encoding, "bf16");

    SIZED(understage_bank_info, bank);
    FILLED(bank, understage_checkpoint_bank(model, 1, bank));
    CHECK(bank->layer == 2 && bank->experts == EXPERTS && bank->top_k == 2 && bank->chunk_experts == 0);
    CHECK(bank->plane_count == PLANES && bank->expert_bytes == PLANES * PLANE_BYTES);
    FILLED(bank, understage_checkpoint_bank(model, 2, bank));
    CHECK(bank->layer == 0 && bank->experts == 4 && bank->chunk_experts == 1);

    SIZED(understage_plane_info, plane);
    FILLED(plane, understage_checkpoint_plane(model, 1, 2, plane));
    SAME(plane->name, "down");
    SAME(plane->tensor, "blk.2.ffn_down_exps.weight");
    SAME(plane->encoding, "F32");
    CHECK(plane->dimension_count == 2 && plane->shape[0] == 16 && plane->shape[1] == 16);
    CHECK(plane->bytes == PLANE_BYTES);

    uint32_t id;
    OK(understage_checkpoint_lookup_id(model, 2, 7, &id));
    CHECK(id == 3);
    uint64_t ids[2 * HEADS];
    OK(understage_checkpoint_row_ids(model, 0, &STEP, ids, COUNT(ids)));
    for (size_t index = 0; index < COUNT(ids); index++) CHECK(ids[index] == row_id(index / HEADS, index % HEADS));
    OK(understage_checkpoint_verify(model));
}

// Describes the model's own table and its first plane again, by where they lie.
static void raw_checkpoint(void) {
    SIZED(understage_tensor_info, rows);
    SIZED(understage_tensor_info, gate);
    FILLED(rows, understage_checkpoint_external_tensor(model, 0, rows));
    FILLED(gate, understage_checkpoint_external_tensor(model, 1, gate));
    SAME(rows->name, "per_layer_token_embd.weight");
    SAME(rows->path, path);
    CHECK(rows->bytes == ROWS * 2 * WIDTH);

    // Arrays of these are read with the released size as their stride.
    understage_extent halves[] = {{path, rows->offset, 30}, {path, rows->offset + rows->bytes / 2, 30}};
    understage_extent quarters[4];
    understage_raw_plane planes[4];
    for (size_t index = 0; index < 4; index++) {
        quarters[index] = (understage_extent){path, gate->offset + index * 2 * PLANE_BYTES, 2};
        planes[index] = (understage_raw_plane){sizeof *planes, index % 2 ? "b" : "a", PLANE_BYTES, quarters + index, 1};
    }
    understage_raw_table tables[] = {
        {sizeof *tables, 4, 0.5f, 2 * WIDTH, "e4m3", halves, 1},
        {sizeof *tables, 5, 0, 2 * WIDTH, "bf16", halves + 1, 1},
    };
    understage_raw_bank banks[] = {{sizeof *banks, 8, 1, planes, 2}, {sizeof *banks, 9, 1, planes + 2, 2}};
    understage_checkpoint *raw;
    OK(understage_checkpoint_open_raw(tables, 2, banks, 2, &raw));
    understage_engine *engine = open_engine(raw, WITH_EXPERTS);
    understage_checkpoint_free(raw);

    float out[2 * WIDTH];
    SIZED(understage_rows_request, request, .table = 1, .ids = (uint64_t[]){0}, .id_count = 1,
          .dtype = UNDERSTAGE_F32, .out = out, .out_bytes = sizeof out);
    OK(understage_rows(engine, request));
    CHECK(is_row(out, 30, UNDERSTAGE_F32));
    // Row 0 starts with 0.0 and 3.0, whose bytes are 00 00 40 40. As an E4M3 code, 0x40 is 2.
    request->table = 0;
    OK(understage_rows(engine, request));
    CHECK(out[0] == 0 && out[2] == 1);

    int32_t slot;
    understage_lease *lease;
    understage_memory memory;
    SIZED(understage_acquire_request, acquire, .layer = 9, .ids = (uint32_t[]){1}, .id_count = 1);
    OK(understage_acquire(engine, acquire, &slot, 1, &lease));
    OK(understage_lease_plane(lease, (uint32_t)slot, 1, &memory));
    CHECK(is_plane(memory.address, 0, 0, 7, 0));
    understage_lease_free(lease);
    OK(understage_engine_free(engine));
}

static void note_progress(void *data, uint64_t done, uint64_t total) {
    CHECK(total == ROWS * 2 * WIDTH);
    *(uint64_t *)data = done;
}

static void opening(void) {
    FILE *file = fopen("pinned.toml", "w");
    CHECK(file);
    fputs("backend = 'pinned'\nmemory.lock = false\nrows.decoder = 'scalar'\n", file);
    fputs("io = { reader = 'pread', direct = 'off' }\nexperts = { slots = 3, cache_mib = 8 }\n", file);
    CHECK(fclose(file) == 0);

    uint64_t done = 0;
    understage_plan *plan;
    SIZED(understage_options, options, .config_path = "pinned.toml", .progress = note_progress, .progress_data = &done);
    SIZED(understage_plan_info, totals);
    OK(understage_plan_new(model, options, &plan));
    FILLED(totals, understage_plan_describe(plan, totals));
    CHECK(!totals->refusal && totals->device_bytes == 0 && totals->host_bytes <= totals->usable_host_bytes);
    uint64_t sum = 0;
    for (size_t index = 0; index < totals->item_count; index++) {
        CHECK(*totals->items[index].purpose && totals->items[index].device_bytes == 0);
        sum += totals->items[index].host_bytes;
    }
    CHECK(sum > 0 && sum == totals->host_bytes);

    understage_memory memory[3 * PLANES];
    SIZED(understage_slot_array, array);
    CHECK(totals->slot_array_count == COUNT(memory));
    for (size_t index = 0; index < COUNT(memory); index++) {
        FILLED(array, understage_plan_slot_array(plan, index, array));
        CHECK(array->bytes == array->slots * PLANE_BYTES && !array->address);
        memory[index] = (understage_memory){calloc(1, array->bytes), array->bytes};
    }
    understage_plan_free(plan);

    understage_engine *engine;
    options->cancel = cancelled;
    FAILS(CANCELLED, understage_engine_open(model, options, &engine));
    CHECK(!engine);
    options->cancel = NULL;
    options->slot_memory = memory;
    options->slot_memory_count = COUNT(memory);
    OK(understage_engine_open(model, options, &engine));
    CHECK(done == ROWS * 2 * WIDTH);
    OK(understage_engine_verify(engine));

    SIZED(understage_engine_info, info);
    FILLED(info, understage_engine_describe(engine, info));
    SAME(info->pipeline, "fused");
    SAME(info->device, "host");
    SAME(info->backend, "pinned");
    SAME(info->reader, "pread");
    SAME(info->decoder, "scalar");
    CHECK(info->direct_io == 0 && info->alignment >= 1 && info->numa_node < 1024);
    CHECK(info->host_bytes > 0 && info->device_bytes == 0 && info->cache_bytes == 0);
    CHECK(info->slot_array_count == COUNT(memory) && info->stage_count >= 6);
    for (size_t index = 0; index < info->warning_count; index++) CHECK(*info->warnings[index]);

    int32_t slot;
    understage_lease *lease;
    SIZED(understage_acquire_request, request, .layer = 2, .ids = (uint32_t[]){6}, .id_count = 1);
    OK(understage_acquire(engine, request, &slot, 1, &lease));
    size_t planes_seen = 0;
    for (size_t index = 0; index < COUNT(memory); index++) {
        FILLED(array, understage_engine_slot_array(engine, index, array));
        CHECK(array->address == memory[index].address && array->layer_count == 1);
        if (array->layers[0] != 2) continue;
        CHECK(array->chunk_experts == 0 && array->slots == 3);
        CHECK(is_plane((char *)array->address + slot * PLANE_BYTES, 2, array->plane, 6, 0));
        planes_seen++;
    }
    CHECK(planes_seen == PLANES);
    understage_lease_free(lease);
    OK(understage_engine_free(engine));
    for (size_t index = 0; index < COUNT(memory); index++) free(memory[index].address);
}

static void rows(void) {
    understage_engine *engine = open_engine(model, WITH_EXPERTS);
    float out[5 * WIDTH] = {0};
    size_t bytes;
    SIZED(understage_gather_request, gather, .sequences = &STEP, .sequence_count = 1, .dtype = UNDERSTAGE_F32,
          .priority = UNDERSTAGE_DECODE, .tables = (size_t[]){0}, .table_count = 1, .heads = TWO_HEADS,
          .head_count = 2, .out = out, .out_bytes = sizeof out, .stride = 3 * ROW_BYTES);
    OK(understage_gather_bytes(engine, gather, &bytes));
    CHECK(bytes == sizeof out);
    OK(understage_gather(engine, gather));
    CHECK(is_step(out, 3 * ROW_BYTES) && out[2 * WIDTH + 1] == 0);

    uint64_t ticket, taken;
    struct pollfd ready = {.events = POLLIN};
    memset(out, 0, sizeof out);
    gather->priority = UNDERSTAGE_PREFILL;
    OK(understage_completion_fd(engine, &ready.fd));
    OK(understage_submit_gather(engine, gather, &ticket));
    CHECK(poll(&ready, 1, -1) == 1);
    OK(understage_wait(engine, 0, &taken, NULL));
    CHECK(ticket != 0 && taken == ticket && is_step(out, 3 * ROW_BYTES));
    FAILS(NOT_READY, understage_wait(engine, 0, &taken, NULL));

    SIZED(understage_stats, stats);
    FILLED(stats, understage_engine_stats(engine, stats));
    CHECK(stats->reads > 0 && stats->bytes_read > stats->reads && stats->rows_from_cache == 4);
    CHECK(stats->keep_alive_reads == 0 && stats->expert_requests == 0);
    SIZED(understage_stage_profile, stage);
    FILLED(stage, understage_engine_profile(engine, 0, stage));
    SAME(stage->actor, "hasher");
    CHECK(stage->wait.count == 2 && stage->service.count == 2);
    CHECK(stage->service.p50_ns <= stage->service.p99_ns && stage->service.p99_ns <= stage->service.max_ns);
    CHECK(stage->service.mean_ns <= stage->service.max_ns);

    SIZED(understage_rows_request, by_id, .ids = (uint64_t[]){59, 3}, .id_count = 2, .dtype = UNDERSTAGE_BF16,
          .priority = UNDERSTAGE_DECODE, .out = out, .out_bytes = sizeof out, .stride = ROW_BYTES);
    OK(understage_hint_gather(engine, gather));
    OK(understage_hint_rows(engine, by_id));
    OK(understage_rows(engine, by_id));
    CHECK(is_row(out, 59, UNDERSTAGE_BF16) && is_row(out + WIDTH, 3, UNDERSTAGE_BF16));
    by_id->dtype = UNDERSTAGE_RAW;
    by_id->stride = 0;
    OK(understage_submit_rows(engine, by_id, &ticket));
    OK(understage_wait_for(engine, ticket, UNDERSTAGE_FOREVER, NULL));
    CHECK(is_row(out + WIDTH / 2, 3, UNDERSTAGE_RAW));

    gather->cancel = cancelled;
    FAILS(CANCELLED, understage_gather(engine, gather));
    by_id->cancel = cancelled;
    FAILS(CANCELLED, understage_rows(engine, by_id));
    by_id->cancel = NULL;
    by_id->table = 1;
    FAILS(REQUEST, understage_rows(engine, by_id));
    by_id->table = 0;
    OK(understage_engine_shutdown(engine));
    FAILS(STOPPED, understage_rows(engine, by_id));
    OK(understage_engine_free(engine));
}

static void experts(void) {
    understage_engine *engine = open_engine(model, WITH_EXPERTS);
    understage_lease *lease;
    int32_t slots[EXPERTS];
    SIZED(understage_acquire_request, request, .layer = 2, .priority = UNDERSTAGE_DECODE,
          .ids = (uint32_t[]){7, 1, 7}, .id_count = 3);
    OK(understage_acquire(engine, request, slots, 3, &lease));
    CHECK(slots[0] == slots[2] && slots[0] != slots[1]);
    CHECK(check_and_free(lease, 2, 0) == (1 << 7 | 1 << 1));
    OK(understage_acquire(engine, request, slots, 3, &lease));
    understage_lease_free(lease);
    SIZED(understage_stats, stats);
    FILLED(stats, understage_engine_stats(engine, stats));
    CHECK(stats->expert_requests == 4 && stats->expert_misses == 2);
    CHECK(stats->expert_staging_hits == 0 && stats->experts_read == 2);

    request->ids = (uint32_t[]){0, 1, 2, 3, 4, 5, 6, 7};
    request->id_count = EXPERTS;
    FAILS(CAPACITY, understage_acquire(engine, request, slots, EXPERTS, &lease));
    CHECK(!lease && !memcmp(slots, (int32_t[EXPERTS]){0}, sizeof slots));

    understage_waves *waves;
    const uint32_t *resident;
    size_t count;
    OK(understage_waves_start(engine, request, &waves));
    OK(understage_waves_resident(waves, &resident, &count));
    CHECK(count == 2 && resident[0] == 1 && resident[1] == 7);
    unsigned served = 0;
    for (;;) {
        OK(understage_waves_next(waves, &lease));
        if (!lease) break;
        served += check_and_free(lease, 2, 0);
    }
    CHECK(served == 0xFF);
    understage_waves_free(waves);

    uint64_t ticket;
    SIZED(understage_acquire_request, chunk, .ids = (uint32_t[]){3}, .id_count = 1, .flags = UNDERSTAGE_CHUNK_EXPERTS);
    OK(understage_hint_experts(engine, chunk));
    OK(understage_submit_acquire(engine, chunk, &ticket));
    OK(understage_wait_for(engine, ticket, UNDERSTAGE_FOREVER, &lease));
    CHECK(check_and_free(lease, 0, 1) == 1 << 3);
    chunk->cancel = cancelled;
    FAILS(CANCELLED, understage_acquire(engine, chunk, slots, 1, &lease));
    OK(understage_engine_free(engine));
}

// The statuses that the other parts do not meet. DIRECT_IO depends on the machine, and INTERNAL needs a bug.
static void statuses(void) {
    understage_checkpoint *other;
    understage_engine *engine;
    FAILS(ARGUMENT, understage_checkpoint_open(NULL, &other));
    FAILS(IO, understage_checkpoint_open("absent.gguf", &other));
    SIZED(understage_options, options, .config_toml = "no_such_key = 1");
    FAILS(CONFIG, understage_engine_open(model, options, &engine));
    options->config_toml = "device = 'cuda:999'";
    FAILS(DEVICE, understage_engine_open(model, options, &engine));

    // Every code and scale of this row is 0xFF, which is NaN.
    FILE *file = fopen("nan.bin", "w");
    CHECK(file);
    for (int at = 0; at < 264; at++) fputc(0xFF, file);
    CHECK(fclose(file) == 0);
    FAILS(CHECKPOINT, understage_checkpoint_open("nan.bin", &other));
    SIZED(understage_raw_table, table, .row_bytes = 264, .encoding = "e4m3_e8m0_32_row264",
          .extents = &(understage_extent){"nan.bin", 0, 1}, .extent_count = 1);
    OK(understage_checkpoint_open_raw(table, 1, NULL, 0, &other));
    engine = open_engine(other, "rows.cache_mib = 0");
    float out[256];
    SIZED(understage_rows_request, request, .ids = (uint64_t[]){0}, .id_count = 1, .dtype = UNDERSTAGE_F32,
          .out = out, .out_bytes = sizeof out);
    FAILS(INVALID_ROW, understage_rows(engine, request));
    OK(understage_engine_free(engine));
    understage_checkpoint_free(other);

    file = fopen("one-request.toml", "w");
    CHECK(file);
    fputs("driver = 'caller'\nqueues.requests = 1\n", file);
    CHECK(fclose(file) == 0);
    engine = open_engine(model, "pipeline = 'one-request.toml'\nrows.cache_mib = 0");
    uint64_t ticket;
    OK(understage_submit_rows(engine, request, &ticket));
    request->out = out + WIDTH;
    request->out_bytes = ROW_BYTES;
    FAILS(BUSY, understage_submit_rows(engine, request, &ticket));
    OK(understage_engine_free(engine));
}

static void *stream, *on_gpu;

static const void *download(const void *from, size_t bytes) {
    static char copy[PLANE_BYTES];
    CUDA(cuMemcpyDtoHAsync_v2(copy, from, bytes, stream));
    CUDA(cuStreamSynchronize(stream));
    return copy;
}

// The stream is not being captured, so each record runs at once, in place of a graph's launch.
static void graph_gate(const understage_engine *engine, uint64_t flags) {
    understage_gate *gate;
    SIZED(understage_gate_options, options, .table = 0, .max_tokens = 2, .dtype = UNDERSTAGE_F32, .heads = TWO_HEADS,
          .head_count = 2, .timeout_us = UINT64_C(3600000000), .flags = flags);
    SIZED(understage_gate_info, info);
    OK(understage_gate_new(engine, options, &gate));
    FILLED(info, understage_gate_describe(gate, info));
    CHECK(info->waits_on_gpu == !flags);

    SIZED(understage_gate_step, step, .sequences = &STEP, .sequence_count = 1);
    OK(understage_gate_submit(gate, stream, step));
    OK(understage_gate_record(gate, stream, on_gpu, PLANE_BYTES, 2, 3 * ROW_BYTES));
    CHECK(is_step(download(on_gpu, PLANE_BYTES), 3 * ROW_BYTES));
    OK(understage_gate_check(gate));

    step->cancel = cancelled;
    OK(understage_gate_submit(gate, stream, step));
    OK(understage_gate_record(gate, stream, on_gpu, PLANE_BYTES, 2, 0));
    CHECK(!memcmp(download(on_gpu, PLANE_BYTES), (char[4 * ROW_BYTES]){0}, 4 * ROW_BYTES));
    FAILS(CANCELLED, understage_gate_check(gate));

    understage_sequence unknown = STEP;
    unknown.tokens = (uint32_t[]){0, 0};
    memcpy(info->late_tokens, STEP.tokens, 2 * sizeof *STEP.tokens);
    SIZED(understage_gate_step, late, .sequences = &unknown, .sequence_count = 1, .flags = UNDERSTAGE_LATE_TOKENS);
    OK(understage_gate_submit(gate, stream, late));
    OK(understage_gate_record(gate, stream, on_gpu, PLANE_BYTES, 2, 0));
    CHECK(is_step(download(on_gpu, PLANE_BYTES), 2 * ROW_BYTES));
    OK(understage_gate_check(gate));
    understage_gate_free(gate);
}

static void cuda(void) {
    understage_engine *engine;
    SIZED(understage_options, options, .config_toml = WITH_EXPERTS "device = 'cuda'");
    CUDA(cuInit(0));
    CUDA(cuCtxCreate_v2(&options->cuda_context, 0, 0));
    CUDA(cuStreamCreate(&stream, 0));
    CUDA(cuMemAlloc_v2(&on_gpu, PLANE_BYTES));
    OK(understage_engine_open(model, options, &engine));

    SIZED(understage_gather_request, gather, .sequences = &STEP, .sequence_count = 1, .dtype = UNDERSTAGE_F32,
          .heads = TWO_HEADS, .head_count = 2, .out = on_gpu, .out_bytes = PLANE_BYTES,
          .flags = UNDERSTAGE_OUT_ON_GPU | UNDERSTAGE_ON_STREAM, .stream = stream);
    OK(understage_gather(engine, gather));
    CHECK(is_step(download(on_gpu, 4 * ROW_BYTES), 2 * ROW_BYTES));
    SIZED(understage_rows_request, by_id, .ids = (uint64_t[]){42}, .id_count = 1, .dtype = UNDERSTAGE_F32,
          .out = on_gpu, .out_bytes = PLANE_BYTES, .flags = gather->flags, .stream = stream);
    OK(understage_rows(engine, by_id));
    CHECK(is_row(download(on_gpu, ROW_BYTES), 42, UNDERSTAGE_F32));

    understage_lease *lease;
    understage_memory plane;
    SIZED(understage_acquire_request, request, .layer = 2, .ids = (uint32_t[]){6, 4}, .id_count = 2);
    SIZED(understage_lease_info, info);
    OK(understage_acquire_on(engine, request, on_gpu, 2, stream, &lease));
    FILLED(info, understage_lease_describe(lease, info));
    CHECK(!memcmp(download(on_gpu, 2 * sizeof(int32_t)), info->slots, 2 * sizeof(int32_t)));
    OK(understage_lease_plane(lease, info->slots[1], 2, &plane));
    CHECK(is_plane(download(plane.address, plane.bytes), 2, 2, 4, 0));
    OK(understage_lease_release_on(lease, stream));

    graph_gate(engine, 0);
    graph_gate(engine, UNDERSTAGE_FILL_BEFORE_LAUNCH);
    OK(understage_engine_free(engine));
    CUDA(cuMemFree_v2(on_gpu));
    CUDA(cuStreamDestroy_v2(stream));
    CUDA(cuCtxDestroy_v2(options->cuda_context));
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    path = arguments[1];
    unsigned major, minor, patch;
    CHECK(sscanf(understage_version(), "%u.%u.%u", &major, &minor, &patch) == 3);
    OK(understage_checkpoint_open(path, &model));
    OK(understage_cancel_token_new(&cancelled));
    OK(understage_cancel(cancelled));

    checkpoint();
    raw_checkpoint();
    opening();
    rows();
    experts();
    statuses();
    cuda();

    understage_cancel_token_free(cancelled);
    understage_checkpoint_free(model);
    puts("passed");
    return 0;
}
