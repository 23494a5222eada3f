// Gathers, rows by id, completions and cancellation.

#include <math.h>
#include <poll.h>
#include <pthread.h>

#include "check.h"

typedef char Prompt[COUNT(TOKENS)][TABLES][HEADS][STORED];

static understage_gather_request gather_into(Prompt *out) {
    SIZED(understage_gather_request, request, .sequences = &PROMPT, .sequence_count = 1, .dtype = UNDERSTAGE_RAW,
          .out = out, .out_bytes = sizeof *out);
    return request;
}

static int is_the_prompt(Prompt *rows) {
    return are_stored_rows((*rows)[0][0], sizeof **rows, 0, &PROMPT) &&
           are_stored_rows((*rows)[0][1], sizeof **rows, 1, &PROMPT);
}

static void sequences_and_selections(const understage_engine *engine) {
    Prompt out;
    size_t bytes;
    understage_gather_request request = gather_into(&out);
    OK(understage_gather_bytes(engine, &request, &bytes));
    CHECK(bytes == sizeof out);
    // The second continues the first, so together they are the prompt.
    understage_sequence parts[] = {{NULL, 0, TOKENS, 2, NULL}, {TOKENS, 2, TOKENS + 2, 3, NULL}};
    request.sequences = parts;
    request.sequence_count = 2;
    OK(understage_gather(engine, &request));
    CHECK(is_the_prompt(&out));

    struct { char rows[2][STORED], gap[8]; } some[COUNT(TOKENS)];
    memset(some, '.', sizeof some);
    request.tables = (size_t[]){1}, request.table_count = 1;
    request.heads = (size_t[]){23, 2}, request.head_count = 2;
    request.out = some, request.out_bytes = sizeof some, request.stride = sizeof *some;
    parts[1].mask = (uint8_t[]){1, 255, 1, 1, 0};
    OK(understage_gather(engine, &request));
    for (size_t token = 0; token < 4; token++) {
        CHECK(!memcmp(some[token].rows[0], out[token][1][23], STORED));
        CHECK(!memcmp(some[token].rows[1], out[token][1][2], STORED) && !memcmp(some[token].gap, "........", 8));
    }
    CHECK(!memcmp(some[4].rows, (char[2 * STORED]){0}, 2 * STORED));

    request.out_bytes = 100;
    FAILS(REQUEST, "has 100 bytes", understage_gather(engine, &request));
    parts[0].tokens = (uint32_t[]){1, 129280};
    FAILS(REQUEST, "token 129280", understage_gather(engine, &request));
}

// An E4M3 code, times its block's power of two.
static float decoded(const uint8_t *row, size_t column) {
    int exponent = row[column] >> 3 & 15, mantissa = row[column] & 7, scale = row[WIDTH + column / 32] - 127;
    float size = exponent ? ldexpf((float)(8 + mantissa), exponent - 10 + scale) : ldexpf((float)mantissa, scale - 9);
    return row[column] & 0x80 ? -size : size;
}

static void decoded_rows(const understage_engine *engine) {
    uint64_t ids[] = {77, 0, 77}, ticket;
    float wide[COUNT(ids)][WIDTH];
    uint16_t narrow[COUNT(ids)][WIDTH + 2];
    SIZED(understage_rows_request, request, .table = 1, .ids = ids, .id_count = COUNT(ids), .dtype = UNDERSTAGE_F32,
          .priority = UNDERSTAGE_DECODE, .out = wide, .out_bytes = sizeof wide);
    OK(understage_hint_rows(engine, &request));
    OK(understage_rows(engine, &request));
    request.dtype = UNDERSTAGE_BF16, request.out = narrow, request.out_bytes = sizeof narrow;
    request.stride = sizeof *narrow;
    OK(understage_submit_rows(engine, &request, &ticket));
    OK(understage_wait_for(engine, ticket, UNDERSTAGE_FOREVER, NULL));
    FAILS(NOT_READY, "was taken", understage_wait_for(engine, ticket, UNDERSTAGE_FOREVER, NULL));
    for (size_t index = 0; index < COUNT(ids); index++) {
        uint8_t row[STORED];
        stored_row(row, 1, ids[index]);
        for (size_t column = 0; column < WIDTH; column++) {
            float expected = decoded(row, column);
            uint32_t widened = (uint32_t)narrow[index][column] << 16;
            CHECK(!memcmp(&wide[index][column], &expected, 4) && !memcmp(&widened, &expected, 4));
        }
    }
    ids[1] = 1ull << 40;
    FAILS(REQUEST, "outside table 1", understage_hint_rows(engine, &request));
    FAILS(REQUEST, "outside table 1", understage_submit_rows(engine, &request, &ticket));
    CHECK(ticket == 0);
}

static void completions(const understage_engine *engine) {
    Prompt out;
    understage_gather_request request = gather_into(&out);
    understage_lease *lease;
    uint64_t submitted, taken;
    struct pollfd watch = {.events = POLLIN};
    OK(understage_completion_fd(engine, &watch.fd));
    FAILS(NOT_READY, "no request", understage_wait(engine, 1000, &taken, NULL));
    CHECK(taken == 0 && poll(&watch, 1, 0) == 0);
    OK(understage_hint_gather(engine, &request));
    OK(understage_submit_gather(engine, &request, &submitted));
    CHECK(poll(&watch, 1, 60000) == 1);
    OK(understage_wait(engine, 0, &taken, &lease));
    CHECK(taken == submitted && !lease && is_the_prompt(&out) && poll(&watch, 1, 0) == 0);

    understage_cancel_token *token;
    OK(understage_cancel_token_new(&token));
    OK(understage_cancel(token));
    request.cancel = token;
    OK(understage_submit_gather(engine, &request, &submitted));
    understage_cancel_token_free(token);
    FAILS(CANCELLED, "cancelled", understage_wait(engine, UNDERSTAGE_FOREVER, &taken, NULL));
    CHECK(taken == submitted);

    // The engine is freed with these still open.
    SIZED(understage_rows_request, empty, .dtype = UNDERSTAGE_RAW);
    understage_status status = UNDERSTAGE_OK;
    for (int i = 0; i < 100000 && status == UNDERSTAGE_OK; i++)
        status = understage_submit_rows(engine, &empty, &submitted);
    FAILS(BUSY, "take a completion", status);
}

static void *gather_often(void *engine) {
    for (int round = 0; round < 10; round++) {
        Prompt out = {0};
        understage_gather_request request = gather_into(&out);
        OK(understage_gather(engine, &request));
        CHECK(is_the_prompt(&out));
    }
    return NULL;
}

static void threads_and_statistics(understage_engine *engine) {
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT(threads); i++) CHECK(!pthread_create(&threads[i], NULL, gather_often, engine));
    for (size_t i = 0; i < COUNT(threads); i++) CHECK(!pthread_join(threads[i], NULL));
    understage_stats stats = stats_of(engine);
    CHECK(stats.reads > 0 && stats.bytes_read >= 512 * stats.reads && stats.rows_from_cache > 0);

    SIZED(understage_engine_info, info);
    SIZED(understage_stage_profile, stage);
    size_t index = 0;
    do OK(understage_engine_profile(engine, index++, &stage));
    while (strcmp(stage.actor, "reader"));
    CHECK(stage.service.count > 0 && stage.wait.count == stage.service.count && stage.service.mean_ns > 0);
    CHECK(stage.service.p50_ns <= stage.service.p99_ns && stage.service.p99_ns <= stage.service.max_ns);
    OK(understage_engine_describe(engine, &info));
    OK(understage_engine_profile(engine, info.stage_count - 1, &stage));
    FAILS(ARGUMENT, "no stage", understage_engine_profile(engine, info.stage_count, &stage));
}

void test_rows(void) {
    understage_engine *engine = open_engine(NULL);
    threads_and_statistics(engine);
    sequences_and_selections(engine);
    decoded_rows(engine);
    completions(engine);
    OK(understage_engine_free(engine));
}
