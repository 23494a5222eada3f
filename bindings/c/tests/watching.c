// What an operator sees: logs, statistics, and the causes of errors.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "check.h"

#define WITH_PREAD "io = { reader = 'pread' }\nrows.cache_mib = 0\n"

static atomic_int direct_read_errno, reads_are_held;

// The library's reads come here, so that a test can hold them up, or fail the direct ones.
ssize_t pread64(int fd, void *out, size_t bytes, off64_t offset) {
    while (reads_are_held) usleep(1000);
    if (direct_read_errno && fcntl(fd, F_GETFL) & O_DIRECT) {
        errno = direct_read_errno;
        return -1;
    }
    return syscall(SYS_pread64, fd, out, bytes, offset);
}

typedef struct {
    int count;
    uint32_t level;
    char message[512];
} Log;

static void note(void *data, uint32_t level, const char *message) {
    Log *log = data;
    log->count++;
    log->level = level;
    snprintf(log->message, sizeof log->message, "%s", message);
    FAILS(ARGUMENT, "from inside it", understage_set_log_callback(NULL, NULL));
}

static char row[STORED];
static const understage_rows_request ROW_7 = {.struct_size = sizeof ROW_7, .ids = (const uint64_t[]){7}, .id_count = 1,
                                              .dtype = UNDERSTAGE_RAW, .out = row, .out_bytes = sizeof row};

// The synthetic DeepSeek model refuses to fall back, so this serves its table as a raw one.
static understage_engine *open_raw_table(void) {
    understage_tensor_info tensor = tensor_named("blk.1.engram_embd.weight");
    understage_extent extent = {.path = MODEL, .offset = tensor.offset, .count = 100};
    SIZED(understage_raw_table, table, .row_bytes = STORED, .extents = &extent, .extent_count = 1);
    SIZED(understage_options, options, .config_toml = WITH_PREAD);
    understage_checkpoint *checkpoint;
    understage_engine *engine;
    OK(understage_checkpoint_open_raw(&table, 1, NULL, 0, &checkpoint));
    OK(understage_engine_open(checkpoint, &options, &engine));
    understage_checkpoint_free(checkpoint);
    return engine;
}

static void fall_back_late(void) {
    understage_engine *engine = open_raw_table();
    SIZED(understage_engine_info, before);
    SIZED(understage_engine_info, after);
    OK(understage_engine_describe(engine, &before));
    direct_read_errno = EINVAL;
    OK(understage_rows(engine, &ROW_7));
    direct_read_errno = 0;
    CHECK(is_stored_row(row, 0, 7));
    OK(understage_engine_describe(engine, &after));
    CHECK(before.direct_io && !after.direct_io && after.warning_count == before.warning_count + 1);
    CHECK(strstr(after.warnings[before.warning_count], "through the page cache") != NULL);
    CHECK(stats_of(engine).direct_io_fallbacks == 1);
    OK(understage_engine_free(engine));
}

static void logs(void) {
    Log log = {0};
    OK(understage_set_log_callback(note, &log));
    fall_back_late();
    CHECK(log.count == 1 && log.level == UNDERSTAGE_LOG_WARNING && strstr(log.message, "a direct read of " MODEL));
    OK(understage_set_log_callback(NULL, NULL));
    fall_back_late();
    CHECK(log.count == 1);
}

static void causes_of_errors(void) {
    understage_checkpoint *checkpoint;
    FAILS(IO, "missing.gguf", understage_checkpoint_open("missing.gguf", &checkpoint));
    CHECK(understage_last_error_errno() == ENOENT && !strcmp(understage_last_error_path(), "missing.gguf"));
    FAILS(ARGUMENT, "path", understage_checkpoint_open(NULL, &checkpoint));
    CHECK(understage_last_error_errno() == 0 && !understage_last_error_path());

    understage_engine *engine = open_engine(WITH_PREAD);
    direct_read_errno = EIO;
    FAILS(IO, "cannot read", understage_rows(engine, &ROW_7));
    direct_read_errno = 0;
    CHECK(understage_last_error_errno() == EIO && !strcmp(understage_last_error_path(), MODEL));
    understage_stats stats = stats_of(engine);
    CHECK(stats.read_errors == 1 && stats.failed_requests == 1 && stats.useful_bytes == 0);
    OK(understage_engine_free(engine));
}

static void a_timeout_and_a_ticket_that_is_gone(void) {
    understage_engine *engine = open_engine(WITH_PREAD);
    uint64_t ticket;
    reads_are_held = 1;
    OK(understage_submit_rows(engine, &ROW_7, &ticket));
    FAILS(NOT_READY, "in time", understage_try_wait_for(engine, ticket, 2000, NULL));
    reads_are_held = 0;
    OK(understage_try_wait_for(engine, ticket, UNDERSTAGE_FOREVER, NULL));
    FAILS(UNKNOWN_TICKET, "taken already", understage_try_wait_for(engine, ticket, UNDERSTAGE_FOREVER, NULL));
    understage_stats stats = stats_of(engine);
    CHECK(stats.row_stall_ns >= 2000000 && stats.expert_stall_ns == 0 && stats.useful_bytes == STORED);
    OK(understage_engine_free(engine));
}

static void misses_by_layer(void) {
    understage_engine *engine = open_engine(WITH_EXPERTS);
    SIZED(understage_acquire_request, request, .layer = 4, .ids = (uint32_t[]){30, 7}, .id_count = 2);
    for (int round = 0; round < 3; round++) {
        understage_lease *lease;
        int32_t slots[2];
        OK(understage_acquire(engine, &request, slots, 2, &lease));
        understage_lease_free(lease);
    }
    uint8_t resident[3];
    SIZED(understage_acquire_request, question, .layer = 4, .ids = (uint32_t[]){30, 8, 7}, .id_count = 3);
    OK(understage_engine_resident(engine, &question, resident));
    CHECK(resident[0] && !resident[1] && resident[2]);
    SIZED(understage_layer_stats, stats);
    for (size_t bank = 0; bank < LAYERS; bank++) {
        OK(understage_engine_layer_stats(engine, bank, &stats));
        CHECK(stats.layer == bank && !stats.chunk_experts);
        CHECK(stats.requests == (bank == 4 ? 6 : 0) && stats.misses == (bank == 4 ? 2 : 0));
    }
    uint64_t bytes;
    OK(understage_engine_slot_bytes(engine, &bytes));
    CHECK(bytes > 0);
    OK(understage_engine_resize_slots(engine, bytes / 2));
    FAILS(ARGUMENT, "no bank 16", understage_engine_layer_stats(engine, LAYERS, &stats));
    OK(understage_engine_free(engine));
}

void test_watching(void) {
    logs();
    causes_of_errors();
    a_timeout_and_a_ticket_that_is_gone();
    misses_by_layer();
}
