// What C can get wrong and Rust cannot: pointers, sizes of structs, and numbers for choices.

#include <pthread.h>

#include "check.h"

// Released numbers, which must never change.
_Static_assert(UNDERSTAGE_OK == 0 && UNDERSTAGE_ERROR_ARGUMENT == 1 && UNDERSTAGE_ERROR_CHECKPOINT == 2 &&
                   UNDERSTAGE_ERROR_CONFIG == 3 && UNDERSTAGE_ERROR_REQUEST == 4 && UNDERSTAGE_ERROR_BUSY == 5 &&
                   UNDERSTAGE_ERROR_CANCELLED == 6 && UNDERSTAGE_ERROR_CAPACITY == 7 && UNDERSTAGE_ERROR_IO == 8 &&
                   UNDERSTAGE_ERROR_DIRECT_IO == 9 && UNDERSTAGE_ERROR_INVALID_ROW == 10 &&
                   UNDERSTAGE_ERROR_DEVICE == 11 && UNDERSTAGE_ERROR_STOPPED == 12 &&
                   UNDERSTAGE_ERROR_NOT_READY == 13 && UNDERSTAGE_ERROR_INTERNAL == 14 &&
                   UNDERSTAGE_ERROR_UNKNOWN_TICKET == 15,
               "a status was renumbered");
_Static_assert(sizeof(understage_sequence) == 40 && sizeof(understage_extent) == 24 &&
                   sizeof(understage_memory) == 16 && sizeof(understage_plan_item) == 24 &&
                   sizeof(understage_durations) == 40,
               "a struct without struct_size has changed");

#define REFUSED(call) FAILS(ARGUMENT, "is NULL", call)
// A pointer to a zeroed struct that is in order.
#define A(type) &(understage_##type){.struct_size = sizeof(understage_##type)}

static void null_handles(void) {
    understage_plan *plan;
    understage_engine *engine;
    understage_lease *lease;
    understage_waves *waves;
    understage_gate *gate;
    understage_memory memory;
    const uint32_t *ids;
    uint64_t number;
    uint32_t id;
    size_t count;
    int fd;
    REFUSED(understage_cancel(NULL));
    REFUSED(understage_checkpoint_verify(NULL));
    REFUSED(understage_checkpoint_describe(NULL, A(checkpoint_info)));
    REFUSED(understage_checkpoint_table(NULL, 0, A(table_info)));
    REFUSED(understage_checkpoint_bank(NULL, 0, A(bank_info)));
    REFUSED(understage_checkpoint_plane(NULL, 0, 0, A(plane_info)));
    REFUSED(understage_checkpoint_external_tensor(NULL, 0, A(tensor_info)));
    REFUSED(understage_checkpoint_lookup_id(NULL, 0, 0, &id));
    REFUSED(understage_checkpoint_row_ids(NULL, 0, &PROMPT, &number, 1));
    REFUSED(understage_plan_new(NULL, NULL, &plan));
    REFUSED(understage_plan_describe(NULL, A(plan_info)));
    REFUSED(understage_plan_slot_array(NULL, 0, A(slot_array)));
    REFUSED(understage_engine_open(NULL, NULL, &engine));
    REFUSED(understage_engine_describe(NULL, A(engine_info)));
    REFUSED(understage_engine_slot_array(NULL, 0, A(slot_array)));
    REFUSED(understage_engine_stats(NULL, A(stats)));
    REFUSED(understage_engine_profile(NULL, 0, A(stage_profile)));
    REFUSED(understage_engine_verify(NULL));
    REFUSED(understage_engine_shutdown(NULL));
    REFUSED(understage_gather_bytes(NULL, A(gather_request), &count));
    REFUSED(understage_gather(NULL, A(gather_request)));
    REFUSED(understage_submit_gather(NULL, A(gather_request), &number));
    REFUSED(understage_hint_gather(NULL, A(gather_request)));
    REFUSED(understage_rows(NULL, A(rows_request)));
    REFUSED(understage_submit_rows(NULL, A(rows_request), &number));
    REFUSED(understage_hint_rows(NULL, A(rows_request)));
    REFUSED(understage_acquire(NULL, A(acquire_request), NULL, 0, &lease));
    REFUSED(understage_acquire_on(NULL, A(acquire_request), NULL, 0, NULL, &lease));
    REFUSED(understage_submit_acquire(NULL, A(acquire_request), &number));
    REFUSED(understage_hint_experts(NULL, A(acquire_request)));
    REFUSED(understage_lease_describe(NULL, A(lease_info)));
    REFUSED(understage_lease_plane(NULL, 0, 0, &memory));
    REFUSED(understage_lease_release_on(NULL, NULL));
    REFUSED(understage_waves_start(NULL, A(acquire_request), &waves));
    REFUSED(understage_waves_resident(NULL, &ids, &count));
    REFUSED(understage_waves_next(NULL, &lease));
    REFUSED(understage_engine_resize_slots(NULL, 0));
    REFUSED(understage_engine_slot_bytes(NULL, &number));
    REFUSED(understage_wait(NULL, 0, &number, &lease));
    REFUSED(understage_wait_for(NULL, 1, 0, &lease));
    REFUSED(understage_completion_fd(NULL, &fd));
    REFUSED(understage_gate_new(NULL, A(gate_options), &gate));
    REFUSED(understage_gate_describe(NULL, A(gate_info)));
    REFUSED(understage_gate_record(NULL, NULL, NULL, 0, 1, 0));
    REFUSED(understage_gate_submit(NULL, NULL, A(gate_step)));
    REFUSED(understage_gate_check(NULL));
    CHECK(!plan && !engine && !lease && !waves && !gate && !number && fd == -1);

    understage_cancel_token_free(NULL);
    understage_checkpoint_free(NULL);
    understage_plan_free(NULL);
    OK(understage_engine_free(NULL));
    understage_lease_free(NULL);
    understage_waves_free(NULL);
    understage_gate_free(NULL);
}

static void bad_pointers(const understage_engine *engine) {
    understage_checkpoint *checkpoint = model;
    REFUSED(understage_checkpoint_open(NULL, &checkpoint));
    CHECK(!checkpoint);
    REFUSED(understage_checkpoint_open(MODEL, NULL));
    REFUSED(understage_checkpoint_open_raw(NULL, 1, NULL, 0, &checkpoint));
    REFUSED(understage_checkpoint_row_ids(model, 0, NULL, NULL, 0));
    REFUSED(understage_checkpoint_row_ids(model, 0, &PROMPT, NULL, 1000));
    REFUSED(understage_cancel_token_new(NULL));
    REFUSED(understage_engine_open(model, NULL, NULL));
    REFUSED(understage_engine_stats(engine, NULL));
    REFUSED(understage_gather(engine, NULL));
    REFUSED(understage_wait(engine, 0, NULL, NULL));

    understage_sequence sequence = {.token_count = 1};
    SIZED(understage_gather_request, request, .sequences = &sequence, .sequence_count = 1, .dtype = UNDERSTAGE_RAW,
          .out_bytes = 1 << 20);
    FAILS(ARGUMENT, "tokens is NULL", understage_gather(engine, &request));
    sequence.tokens = (const uint32_t *)((uintptr_t)TOKENS + 1);
    FAILS(ARGUMENT, "expected a multiple of 4", understage_gather(engine, &request));
    sequence = (understage_sequence){.tokens = TOKENS, .token_count = (size_t)-1};
    FAILS(ARGUMENT, "expected at most", understage_gather(engine, &request));
    sequence = PROMPT;
    FAILS(ARGUMENT, "out is NULL", understage_gather(engine, &request));
    REFUSED(understage_submit_gather(engine, &request, NULL));
    request.head_count = 2;
    FAILS(ARGUMENT, "heads is NULL", understage_gather(engine, &request));
    FAILS(ARGUMENT, "multiple of 8", understage_gather(engine, (void *)((uintptr_t)&request + 4)));
    FAILS(ARGUMENT, "multiple of 8", understage_engine_verify((void *)((uintptr_t)engine + 1)));
}

static void bad_numbers(const understage_engine *engine) {
    SIZED(understage_rows_request, request);
    FAILS(ARGUMENT, "dtype is 0", understage_rows(engine, &request));
    request.dtype = 4;
    FAILS(ARGUMENT, "dtype is 4", understage_rows(engine, &request));
    request.dtype = UNDERSTAGE_F32;
    OK(understage_rows(engine, &request));
    request.priority = 3;
    FAILS(ARGUMENT, "priority is 3", understage_rows(engine, &request));
    request.priority = UNDERSTAGE_PREFILL;
    request.flags = UNDERSTAGE_CHUNK_EXPERTS;
    FAILS(ARGUMENT, "flags is 0x4", understage_rows(engine, &request));
    request.flags = UNDERSTAGE_OUT_ON_GPU;
    FAILS(ARGUMENT, "needs an engine on a GPU", understage_rows(engine, &request));
    request.flags = 0;
    request.stream = &request;
    FAILS(ARGUMENT, "expected UNDERSTAGE_ON_STREAM", understage_rows(engine, &request));
    FAILS(ARGUMENT, "timeout_us is -2", understage_wait_for(engine, 1, -2, NULL));
}

static void structs_of_other_ages(const understage_engine *engine) {
    understage_stats unset = {0};
    FAILS(ARGUMENT, "struct_size of 0", understage_engine_stats(engine, &unset));
    unset.struct_size = 1 << 20;
    FAILS(ARGUMENT, "struct_size of 1048576", understage_engine_stats(engine, &unset));

    struct { understage_table_info known; uint64_t newer; } info = {{.struct_size = sizeof info}, 7};
    OK(understage_checkpoint_table(model, 0, &info.known));
    CHECK(info.known.struct_size == sizeof info && info.known.heads == HEADS && info.newer == 0);

    struct { understage_rows_request known; uint64_t newer; } request = {
        {.struct_size = sizeof request, .dtype = UNDERSTAGE_RAW}, 0};
    OK(understage_rows(engine, &request.known));
    request.newer = 1;
    FAILS(ARGUMENT, "sets a field beyond", understage_rows(engine, &request.known));
}

static void *fail_elsewhere(void *unused) {
    CHECK(!strcmp(understage_last_error(), ""));
    FAILS(ARGUMENT, "engine is NULL", understage_engine_verify(NULL));
    return unused;
}

static void each_thread_has_its_own_message(void) {
    pthread_t thread;
    REFUSED(understage_cancel(NULL));
    CHECK(!pthread_create(&thread, NULL, fail_elsewhere, NULL) && !pthread_join(thread, NULL));
    CHECK(!strcmp(understage_last_error(), "token is NULL"));
}

void test_arguments(void) {
    understage_engine *engine;
    OK(understage_engine_open(model, NULL, &engine));
    null_handles();
    bad_pointers(engine);
    bad_numbers(engine);
    structs_of_other_ages(engine);
    each_thread_has_its_own_message();
    OK(understage_engine_free(engine));
}
