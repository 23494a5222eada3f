// Runs the C tests, and reads for them what the file holds.

#include <fcntl.h>
#include <unistd.h>

#include "check.h"

understage_checkpoint *model;
const uint32_t TOKENS[5] = {0, 671, 4787, 13769, 295};
const understage_sequence PROMPT = {.tokens = TOKENS, .token_count = COUNT(TOKENS)};

void check(int holds, const char *condition, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: failed: %s\nlast error: %s\n", file, line, condition, understage_last_error());
    _exit(1);
}

understage_engine *open_engine(const char *toml) {
    SIZED(understage_options, options, .config_toml = toml);
    understage_engine *engine;
    OK(understage_engine_open(model, &options, &engine));
    return engine;
}

understage_stats stats_of(const understage_engine *engine) {
    SIZED(understage_stats, stats);
    OK(understage_engine_stats(engine, &stats));
    return stats;
}

understage_tensor_info tensor_named(const char *name) {
    SIZED(understage_tensor_info, tensor);
    size_t index = 0;
    do OK(understage_checkpoint_external_tensor(model, index++, &tensor));
    while (strcmp(tensor.name, name));
    return tensor;
}

static void read_tensor(void *out, const char *name, uint64_t index, size_t bytes) {
    understage_tensor_info tensor = tensor_named(name);
    int file = open(tensor.path, O_RDONLY);
    CHECK((index + 1) * bytes <= tensor.bytes);
    CHECK(pread(file, out, bytes, (off_t)(tensor.offset + index * bytes)) == (ssize_t)bytes);
    close(file);
}

void stored_row(void *out, size_t table, uint64_t id) {
    read_tensor(out, table == 0 ? "blk.1.engram_embd.weight" : "blk.14.engram_embd.weight", id, STORED);
}

int is_stored_row(const void *bytes, size_t table, uint64_t id) {
    char row[STORED];
    stored_row(row, table, id);
    return !memcmp(bytes, row, STORED);
}

int are_stored_rows(const void *bytes, size_t stride, size_t table, const understage_sequence *sequence) {
    uint64_t ids[COUNT(TOKENS) * HEADS];
    OK(understage_checkpoint_row_ids(model, table, sequence, ids, COUNT(ids)));
    for (size_t row = 0; row < sequence->token_count * HEADS; row++)
        if (!is_stored_row((const char *)bytes + row / HEADS * stride + row % HEADS * STORED, table, ids[row]))
            return 0;
    return 1;
}

int is_stored_plane(const void *bytes, uint32_t layer, size_t plane, uint32_t expert) {
    static const char *const NAMES[] = {"gate", "up", "down"};
    char name[64], stored[256 * 84];
    size_t size = plane == 2 ? 256 * 84 : 256 * 66;
    snprintf(name, sizeof name, "blk.%u.ffn_%s_exps.weight", layer, NAMES[plane]);
    read_tensor(stored, name, expert, size);
    return !memcmp(bytes, stored, size);
}

static int open_descriptors(void) {
    int count = 0;
    for (int fd = 0; fd < 1024; fd++) count += fcntl(fd, F_GETFD) != -1;
    return count;
}

int main(int argc, char **argv) {
    int descriptors = open_descriptors();
    CHECK(!strcmp(understage_last_error(), ""));
    CHECK(argc == 2 && !strcmp(understage_version(), argv[1]));
    OK(understage_checkpoint_open(MODEL, &model));
    test_arguments();
    test_checkpoints();
    test_download();
    test_opening();
    test_rows();
    test_experts();
    test_matrix();
    test_watching();
    test_cuda();
    understage_checkpoint_free(model);
    CHECK(open_descriptors() == descriptors);
    // To show that the leak checker is watching.
    if (getenv("LEAK_A_HANDLE"))
        for (int i = 0; i < 8; i++) OK(understage_checkpoint_open(MODEL, &model));
    return 0;
}
