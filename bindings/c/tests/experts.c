// Leases and waves.

#include "check.h"

static understage_lease_info check_lease(const understage_lease *lease, uint32_t layer) {
    SIZED(understage_lease_info, info);
    OK(understage_lease_describe(lease, &info));
    for (size_t index = 0; index < info.count; index++)
        for (size_t plane = 0; plane < PLANES; plane++) {
            understage_memory memory;
            OK(understage_lease_plane(lease, info.slots[index], plane, &memory));
            CHECK(is_stored_plane(memory.address, layer, plane, info.ids[index]));
        }
    return info;
}

static void leases(const understage_engine *engine) {
    const uint32_t ids[] = {9, 3, 9, 31};
    int32_t slots[COUNT(ids)];
    understage_lease *lease, *second;
    SIZED(understage_acquire_request, request, .layer = 2, .ids = ids, .id_count = COUNT(ids));
    OK(understage_hint_experts(engine, &request));
    OK(understage_acquire(engine, &request, slots, COUNT(slots), &lease));
    understage_lease_info info = check_lease(lease, 2);
    CHECK(info.count == 4 && !memcmp(info.ids, ids, sizeof ids) && !memcmp(info.slots, slots, sizeof slots));
    understage_stats stats = stats_of(engine);
    CHECK(stats.expert_requests == 3 && stats.expert_misses == 3 && stats.experts_read == 3);

    understage_memory memory;
    FAILS(ARGUMENT, "does not hold slot 99", understage_lease_plane(lease, 99, 0, &memory));
    FAILS(ARGUMENT, "no plane 3", understage_lease_plane(lease, info.slots[0], PLANES, &memory));

    uint32_t in_place[COUNT(ids)];
    request.ids = memcpy(in_place, ids, sizeof ids);
    OK(understage_acquire(engine, &request, (int32_t *)in_place, COUNT(in_place), &second));
    CHECK(!memcmp(in_place, slots, sizeof slots));
    understage_lease_free(second);
    FAILS(REQUEST, "host slots", understage_lease_release_on(lease, NULL));

    uint64_t ticket, taken;
    request.ids = ids, request.layer = 5;
    OK(understage_submit_acquire(engine, &request, &ticket));
    OK(understage_wait(engine, UNDERSTAGE_FOREVER, &taken, &lease));
    CHECK(taken == ticket && check_lease(lease, 5).count == 4);
    understage_lease_free(lease);
    OK(understage_submit_acquire(engine, &request, &ticket));
    OK(understage_wait_for(engine, ticket, UNDERSTAGE_FOREVER, NULL));

    // That needs every slot, so neither of those leases is left.
    request.ids = (uint32_t[SLOTS]){10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21}, request.id_count = SLOTS;
    OK(understage_submit_acquire(engine, &request, &ticket));
    OK(understage_wait_for(engine, ticket, UNDERSTAGE_FOREVER, &lease));
    CHECK(check_lease(lease, 5).count == SLOTS);
    understage_lease_free(lease);
}

static understage_status fail_to_acquire(const understage_engine *engine, const understage_acquire_request *request,
                                         size_t count) {
    int32_t slots[EXPERTS + 1];
    understage_lease *lease = (void *)slots;
    memset(slots, 0xFF, sizeof slots);
    understage_status status = understage_acquire(engine, request, slots, count, &lease);
    for (size_t index = 0; index < count; index++) CHECK(slots[index] == 0);
    CHECK(slots[count] == -1 && !lease);
    return status;
}

static void failures_give_slot_zero(const understage_engine *engine, understage_acquire_request request) {
    FAILS(ARGUMENT, "engine is NULL", fail_to_acquire(NULL, &request, EXPERTS));
    FAILS(ARGUMENT, "request is NULL", fail_to_acquire(engine, NULL, EXPERTS));
    FAILS(CAPACITY, "waves", fail_to_acquire(engine, &request, EXPERTS));
    FAILS(REQUEST, "room for 3 slot ids", fail_to_acquire(engine, &request, 3));

    understage_cancel_token *token;
    OK(understage_cancel_token_new(&token));
    OK(understage_cancel(token));
    request.id_count = 2, request.cancel = token;
    FAILS(CANCELLED, "cancelled", fail_to_acquire(engine, &request, 2));
    understage_cancel_token_free(token);
    request.ids = (uint32_t[]){1, (uint32_t)-2}, request.cancel = NULL;
    FAILS(REQUEST, "no expert 4294967294", fail_to_acquire(engine, &request, 2));
    FAILS(REQUEST, "no expert 4294967294", understage_hint_experts(engine, &request));

    int32_t slots[2];
    understage_lease *lease;
    FAILS(REQUEST, "needs an engine on a GPU", understage_acquire_on(engine, &request, slots, 2, NULL, &lease));
}

static void waves_hold_each_expert_once(const understage_engine *engine, understage_acquire_request request) {
    understage_waves *waves;
    understage_lease *lease;
    const uint32_t *resident;
    size_t resident_count;
    int seen[EXPERTS] = {0};
    OK(understage_waves_start(engine, &request, &waves));
    OK(understage_waves_resident(waves, &resident, &resident_count));
    CHECK(resident_count == 3 && resident[0] == 3 && resident[1] == 9 && resident[2] == 31);
    for (;;) {
        OK(understage_waves_next(waves, &lease));
        if (!lease) break;
        understage_lease_info info = check_lease(lease, request.layer);
        for (size_t index = 0; index < info.count; index++) seen[info.ids[index]]++;
        understage_lease_free(lease);
    }
    for (size_t id = 0; id < EXPERTS; id++) CHECK(seen[id] == 1);
    understage_waves_free(waves);
}

static void handles_outlive_their_engine(const char *toml, understage_acquire_request request) {
    understage_engine *engine = open_engine(toml);
    understage_waves *waves;
    understage_lease *lease, *later;
    OK(understage_waves_start(engine, &request, &waves));
    OK(understage_waves_next(waves, &lease));
    OK(understage_engine_free(engine));
    understage_status status;
    // A wave that had loaded already is still handed out.
    while ((status = understage_waves_next(waves, &later)) == UNDERSTAGE_OK && later) understage_lease_free(later);
    FAILS(STOPPED, "closed", status);
    understage_waves_free(waves);
    CHECK(check_lease(lease, request.layer).count > 0);
    understage_lease_free(lease);
}

static void memory_figure(understage_acquire_request request) {
    SIZED(understage_options, options, .config_toml = "rows.enabled = false", .memory = 1000);
    understage_engine *engine;
    FAILS(CAPACITY, "expected at least", understage_engine_open(model, &options, &engine));
    CHECK(!understage_last_error_is_temporary());
    options.memory = 3 << 20;
    OK(understage_engine_open(model, &options, &engine));
    SIZED(understage_engine_info, info);
    SIZED(understage_slot_pool, pool);
    OK(understage_engine_describe(engine, &info));
    OK(understage_engine_slot_pool(engine, 0, &pool));
    CHECK(info.host_bytes <= options.memory && info.slot_pool_count == 1 && info.slot_array_count == 0);
    CHECK(pool.is_padded && pool.layer_count == LAYERS && pool.slots * pool.slot_bytes > options.memory / 2);

    understage_plan *plan;
    SIZED(understage_slot_pool, planned);
    OK(understage_plan_new(model, &options, &plan));
    OK(understage_plan_slot_pool(plan, 0, &planned));
    CHECK(planned.slots == pool.slots && planned.spare_slots == pool.spare_slots);
    understage_plan_free(plan);

    OK(understage_look_ahead(engine, &request));
    request.flags = UNDERSTAGE_IN_LANDING_ORDER | UNDERSTAGE_BORROW_POOL | UNDERSTAGE_WAIT_FOR_SLOTS;
    understage_waves *waves;
    understage_lease *lease;
    OK(understage_waves_start(engine, &request, &waves));
    for (size_t served = 0; served < EXPERTS; served++) {
        understage_status status;
        do status = understage_waves_try_next(waves, 100, &lease);
        while (status == UNDERSTAGE_ERROR_NOT_READY);
        CHECK(status == UNDERSTAGE_OK && check_lease(lease, request.layer).count == 1);
        understage_lease_free(lease);
    }
    OK(understage_waves_try_next(waves, 0, &lease));
    CHECK(!lease);
    understage_waves_free(waves);
    OK(understage_engine_free(engine));
}

static void waiting_for_slots(const understage_engine *engine, understage_acquire_request request) {
    int32_t slots[SLOTS];
    understage_lease *all, *late;
    request.id_count = SLOTS;
    OK(understage_acquire(engine, &request, slots, SLOTS, &all));
    request.ids = (uint32_t[]){UNDERSTAGE_NO_EXPERT, EXPERTS - 1}, request.id_count = 2;
    FAILS(CAPACITY, "must load 1", understage_acquire(engine, &request, slots, 2, &late));
    CHECK(understage_last_error_is_temporary());
    uint64_t ticket;
    request.flags = UNDERSTAGE_WAIT_FOR_SLOTS;
    OK(understage_submit_acquire(engine, &request, &ticket));
    CHECK(understage_wait_for(engine, ticket, 1000, &late) == UNDERSTAGE_ERROR_NOT_READY);
    understage_lease_free(all);
    OK(understage_wait_for(engine, ticket, UNDERSTAGE_FOREVER, &late));
    SIZED(understage_lease_info, info);
    OK(understage_lease_describe(late, &info));
    CHECK(info.slots[0] == UNDERSTAGE_NO_EXPERT && info.slots[1] < SLOTS);
    understage_lease_free(late);
}

static void roles(void) {
    SIZED(understage_tensor_role, role);
    OK(understage_checkpoint_tensor_role(model, "blk.3.ffn_up_exps.weight", 0, &role));
    CHECK(role.kind == UNDERSTAGE_ROLE_EXPERTS && role.layer == 3 && role.plane == 1);
    CHECK(role.expert == UNDERSTAGE_NO_EXPERT);
    OK(understage_checkpoint_tensor_role(model, "blk.14.engram_embd.weight", 0, &role));
    CHECK(role.kind == UNDERSTAGE_ROLE_ROWS && role.table == 1);
    CHECK(role.rows * STORED == tensor_named("blk.14.engram_embd.weight").bytes);
    OK(understage_checkpoint_tensor_role(model, "blk.14.engram_embd.weight", 1, &role));
    CHECK(role.kind == 0);
}

void test_experts(void) {
    uint32_t all[EXPERTS];
    for (uint32_t id = 0; id < EXPERTS; id++) all[id] = id;
    SIZED(understage_acquire_request, request, .layer = 2, .ids = all, .id_count = EXPERTS);
    understage_engine *engine = open_engine(WITH_EXPERTS);
    leases(engine);
    failures_give_slot_zero(engine, request);
    waves_hold_each_expert_once(engine, request);
    waiting_for_slots(engine, request);
    OK(understage_engine_free(engine));
    memory_figure(request);
    roles();
    handles_outlive_their_engine(WITH_EXPERTS, request);
    handles_outlive_their_engine(WITH_EXPERTS "pipeline = 'inline'", request);
}
