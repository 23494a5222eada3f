// Configurations, plans, the caller's slot memory, and the end of an engine.

#include <pthread.h>

#include "check.h"

static void configurations(void) {
    FILE *file = fopen("engine.toml", "w");
    CHECK(fputs("pipeline = 'inline'\nio.reader = 'pread'\nrows = { decoder = 'scalar', cache_mib = 2 }", file) >= 0);
    fclose(file);
    understage_engine *engine;
    SIZED(understage_options, options, .config_path = "engine.toml");
    SIZED(understage_engine_info, info);
    OK(understage_engine_open(model, &options, &engine));
    OK(understage_engine_describe(engine, &info));
    CHECK(!strcmp(info.pipeline, "inline") && !strcmp(info.reader, "pread") && !strcmp(info.decoder, "scalar"));
    CHECK(!strcmp(info.device, "host") && !strcmp(info.backend, "disk") && info.direct_io && info.alignment >= 512);
    CHECK(info.cache_bytes == 2 << 20 && info.host_bytes > info.cache_bytes && info.device_bytes == 0);
    int fd;
    FAILS(CONFIG, "no eventfd", understage_completion_fd(engine, &fd));
    OK(understage_engine_free(engine));

    options.config_toml = "\nslots = 3";
    FAILS(ARGUMENT, "both", understage_engine_open(model, &options, &engine));
    options.config_path = NULL;
    FAILS(CONFIG, "line 2", understage_engine_open(model, &options, &engine));
    options.config_toml = "\xff";
    FAILS(ARGUMENT, "UTF-8", understage_engine_open(model, &options, &engine));

    understage_plan *plan;
    SIZED(understage_plan_info, totals);
    options.config_toml = "memory.host_budget = 4096";
    OK(understage_plan_new(model, &options, &plan));
    OK(understage_plan_describe(plan, &totals));
    CHECK(totals.refusal && strstr(totals.refusal, "memory.host_budget"));
    understage_plan_free(plan);
    FAILS(CAPACITY, "memory.host_budget", understage_engine_open(model, &options, &engine));
}

static void note_progress(void *left, uint64_t done, uint64_t total) { *(uint64_t *)left = total - done; }
static void cancel_midway(void *token, uint64_t done, uint64_t total) {
    CHECK(done <= total);
    OK(understage_cancel(token));
}

static void pinned_tables(void) {
    uint64_t left = 1;
    understage_engine *engine;
    SIZED(understage_options, options, .config_toml = "backend = 'pinned'\nmemory.lock = false",
          .progress = note_progress, .progress_data = &left);
    OK(understage_engine_open(model, &options, &engine));
    CHECK(left == 0);
    OK(understage_engine_free(engine));

    understage_cancel_token *token;
    OK(understage_cancel_token_new(&token));
    options.cancel = options.progress_data = token;
    options.progress = cancel_midway;
    FAILS(CANCELLED, "opening", understage_engine_open(model, &options, &engine));
    understage_cancel_token_free(token);
}

static void own_slot_memory(void) {
    understage_plan *plan;
    SIZED(understage_options, options, .config_toml = WITH_EXPERTS);
    SIZED(understage_plan_info, info);
    OK(understage_plan_new(model, &options, &plan));
    OK(understage_plan_describe(plan, &info));
    CHECK(!info.refusal && info.slot_array_count == LAYERS * PLANES && info.usable_host_bytes >= info.host_bytes);
    CHECK(understage_usable_host_bytes() >= info.host_bytes);
    uint64_t sum = 0;
    for (size_t item = 0; item < info.item_count; item++) {
        CHECK(*info.items[item].purpose && info.items[item].device_bytes == 0);
        sum += info.items[item].host_bytes;
    }
    CHECK(sum > 0 && sum == info.host_bytes);

    understage_memory memory[LAYERS * PLANES];
    SIZED(understage_slot_array, array);
    for (size_t index = 0; index < COUNT(memory); index++) {
        OK(understage_plan_slot_array(plan, index, &array));
        CHECK(array.layer_count == 1 && array.layers[0] == index / PLANES && array.plane == index % PLANES);
        CHECK(array.slots == SLOTS && !array.chunk_experts && !array.address);
        memory[index] = (understage_memory){calloc(1, array.bytes), array.bytes};
    }
    FAILS(ARGUMENT, "no slot array 48", understage_plan_slot_array(plan, COUNT(memory), &array));
    understage_plan_free(plan);

    understage_engine *engine;
    options.slot_memory = memory;
    options.slot_memory_count = 1;
    FAILS(CONFIG, "expected 48", understage_engine_open(model, &options, &engine));
    options.slot_memory_count = COUNT(memory);
    OK(understage_engine_open(model, &options, &engine));

    understage_lease *lease;
    int32_t slots[2];
    SIZED(understage_acquire_request, request, .layer = 4, .ids = (uint32_t[]){30, 7}, .id_count = 2);
    OK(understage_acquire(engine, &request, slots, 2, &lease));
    for (size_t plane = 0; plane < PLANES; plane++) {
        OK(understage_engine_slot_array(engine, 4 * PLANES + plane, &array));
        CHECK(array.address == memory[4 * PLANES + plane].address);
        for (size_t i = 0; i < 2; i++)
            CHECK(is_stored_plane((char *)array.address + slots[i] * (array.bytes / SLOTS), 4, plane, request.ids[i]));
    }
    understage_lease_free(lease);
    OK(understage_engine_free(engine));
    for (size_t index = 0; index < COUNT(memory); index++) free(memory[index].address);
}

static void *wait_for_ever(void *engine) {
    uint64_t ticket;
    FAILS(STOPPED, "no completion left", understage_wait(engine, UNDERSTAGE_FOREVER, &ticket, NULL));
    CHECK(ticket == 0);
    return NULL;
}

static void shutting_down_frees_a_waiter(const char *toml) {
    understage_engine *engine = open_engine(toml);
    pthread_t waiter;
    CHECK(!pthread_create(&waiter, NULL, wait_for_ever, engine));
    OK(understage_engine_shutdown(engine));
    CHECK(!pthread_join(waiter, NULL));
    SIZED(understage_rows_request, request, .dtype = UNDERSTAGE_RAW);
    FAILS(STOPPED, "closed", understage_rows(engine, &request));
    OK(understage_engine_free(engine));
}

void test_opening(void) {
    configurations();
    pinned_tables();
    own_slot_memory();
    shutting_down_frees_a_waiter("pipeline = 'inline'");
    shutting_down_frees_a_waiter("pipeline = 'staged'");
}
