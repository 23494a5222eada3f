// What a checkpoint says of itself, and checkpoints that are described by extents.

#include <sys/stat.h>
#include <unistd.h>

#include "check.h"

static void contents(void) {
    SIZED(understage_checkpoint_info, info);
    OK(understage_checkpoint_describe(model, &info));
    CHECK(!strcmp(info.family, "deepseek41") && info.table_count == TABLES && info.bank_count == LAYERS);
    CHECK(info.external_tensor_count == TABLES + LAYERS * PLANES && info.note_count == 0 && info.requires_direct_io);

    SIZED(understage_table_info, table);
    OK(understage_checkpoint_table(model, 1, &table));
    CHECK(table.layer == 14 && table.heads == HEADS && table.width == WIDTH && table.stored_row_bytes == STORED);
    CHECK(table.vocab_size == 129280 && table.history == 3 && !strcmp(table.encoding, "e4m3_e8m0_32_row264"));
    FAILS(ARGUMENT, "no table 2", understage_checkpoint_table(model, TABLES, &table));

    // That table is the last thing in the file.
    struct stat file;
    understage_tensor_info tensor = tensor_named("blk.14.engram_embd.weight");
    CHECK(!stat(MODEL, &file) && tensor.offset + tensor.bytes == (uint64_t)file.st_size);
    CHECK(tensor.bytes == table.rows * STORED);
    FAILS(ARGUMENT, "below 50", understage_checkpoint_external_tensor(model, info.external_tensor_count, &tensor));

    SIZED(understage_bank_info, bank);
    OK(understage_checkpoint_bank(model, 3, &bank));
    CHECK(bank.layer == 3 && bank.experts == EXPERTS && bank.top_k == 6 && !bank.chunk_experts);
    CHECK(bank.plane_count == PLANES && bank.expert_bytes == 256 * (66 + 66 + 84));
    FAILS(ARGUMENT, "no bank 16", understage_checkpoint_bank(model, LAYERS, &bank));

    SIZED(understage_plane_info, plane);
    OK(understage_checkpoint_plane(model, 3, 2, &plane));
    CHECK(!strcmp(plane.name, "down") && !strcmp(plane.tensor, "blk.3.ffn_down_exps.weight"));
    CHECK(!strcmp(plane.encoding, "Q2_K") && plane.bytes == 256 * 84);
    CHECK(plane.dimension_count == 2 && plane.shape[0] == 256 && plane.shape[1] == 256);
    FAILS(ARGUMENT, "no plane 3", understage_checkpoint_plane(model, 3, PLANES, &plane));

    uint64_t ids[HEADS];
    FAILS(ARGUMENT, "expected at least 120", understage_checkpoint_row_ids(model, 0, &PROMPT, ids, COUNT(ids)));
    understage_checkpoint *missing;
    FAILS(IO, "absent.gguf", understage_checkpoint_open("absent.gguf", &missing));
}

static void put(FILE *file, uint64_t number, size_t bytes) { CHECK(fwrite(&number, bytes, 1, file) == 1); }
static void put_text(FILE *file, const char *text) { put(file, strlen(text), 8), fputs(text, file); }

// One Grovemoe layer with 8 routed and 2 chunk experts, whose planes are each 8 F32s that count up.
static void write_grovemoe(const char *path) {
    static const char *const NAMES[] = {"gate_exps", "up_exps", "down_exps", "gate_chexps", "up_chexps", "down_chexps"};
    FILE *file = fopen(path, "wb");
    fputs("GGUF", file), put(file, 3, 4), put(file, COUNT(NAMES), 8), put(file, 1, 8);
    put_text(file, "general.architecture"), put(file, 8, 4), put_text(file, "grovemoe");
    uint64_t bytes = 0;
    for (size_t index = 0; index < COUNT(NAMES); index++) {
        char name[64];
        uint64_t experts = index < 3 ? 8 : 2, columns = index % 3 == 2 ? 2 : 4;
        snprintf(name, sizeof name, "blk.0.ffn_%s.weight", NAMES[index]);
        put_text(file, name), put(file, 3, 4), put(file, columns, 8), put(file, 8 / columns, 8), put(file, experts, 8);
        put(file, 0, 4), put(file, bytes, 8);
        bytes += 32 * experts;
    }
    while (ftell(file) % 32) put(file, 0, 1);
    for (uint64_t word = 0; word < bytes / 4; word++) put(file, word, 4);
    CHECK(!fclose(file));
}

static void chunk_experts_and_a_changed_file(void) {
    understage_checkpoint *checkpoint;
    write_grovemoe("grove.gguf");
    OK(understage_checkpoint_open("grove.gguf", &checkpoint));
    SIZED(understage_bank_info, bank);
    OK(understage_checkpoint_bank(checkpoint, 1, &bank));
    CHECK(bank.layer == 0 && bank.experts == 2 && bank.chunk_experts);
    uint32_t id;
    OK(understage_checkpoint_lookup_id(checkpoint, 0, 7, &id));
    CHECK(id == 7);
    OK(understage_checkpoint_lookup_id(checkpoint, 1, 7, &id));
    CHECK(id == 1);

    understage_engine *engine;
    understage_lease *lease;
    understage_memory gate;
    int32_t slot = -1;
    SIZED(understage_options, options, .config_toml = WITH_EXPERTS);
    SIZED(understage_acquire_request, request, .ids = &id, .id_count = 1, .flags = UNDERSTAGE_CHUNK_EXPERTS);
    OK(understage_engine_open(checkpoint, &options, &engine));
    OK(understage_acquire(engine, &request, &slot, 1, &lease));
    OK(understage_lease_plane(lease, (uint32_t)slot, 0, &gate));
    CHECK(gate.bytes == 32 && *(uint32_t *)gate.address == (3 * 8 + 1) * 8);
    understage_lease_free(lease);

    OK(understage_checkpoint_verify(checkpoint));
    OK(understage_engine_verify(engine));
    CHECK(!truncate("grove.gguf", 0));
    FAILS(CHECKPOINT, "grove.gguf", understage_checkpoint_verify(checkpoint));
    FAILS(CHECKPOINT, "grove.gguf", understage_engine_verify(engine));
    request.flags = 0;
    slot = -1;
    FAILS(IO, "grove.gguf", understage_acquire(engine, &request, &slot, 1, &lease));
    CHECK(slot == 0 && !lease);
    OK(understage_engine_free(engine));
    understage_checkpoint_free(checkpoint);
}

static void raw_extents(void) {
    uint64_t rows = tensor_named("blk.1.engram_embd.weight").offset;
    // The table's rows 10 to 19, and then 0 to 9.
    understage_extent halves[] = {{MODEL, rows + 10 * STORED, 10}, {MODEL, rows, 10}};
    understage_extent codes = {MODEL, rows + 20 * STORED, 1};
    understage_raw_table tables[] = {
        {.struct_size = sizeof *tables, .layer = 5, .row_bytes = STORED, .extents = halves, .extent_count = 2},
        {.struct_size = sizeof *tables, .layer = 6, .row_bytes = 16, .encoding = "e4m3", .scale = 0.5f,
         .extents = &codes, .extent_count = 1},
    };
    understage_extent experts = {MODEL, tensor_named("blk.2.ffn_down_exps.weight").offset, EXPERTS};
    SIZED(understage_raw_plane, plane, .name = "all", .bytes = 256 * 84, .extents = &experts, .extent_count = 1);
    SIZED(understage_raw_bank, bank, .layer = 9, .top_k = 2, .planes = &plane, .plane_count = 1);
    understage_checkpoint *checkpoint;
    OK(understage_checkpoint_open_raw(tables, COUNT(tables), &bank, 1, &checkpoint));
    SIZED(understage_table_info, table_info);
    SIZED(understage_bank_info, bank_info);
    OK(understage_checkpoint_table(checkpoint, 1, &table_info));
    OK(understage_checkpoint_bank(checkpoint, 0, &bank_info));
    CHECK(table_info.layer == 6 && !strcmp(table_info.encoding, "e4m3") && bank_info.top_k == 2);

    understage_engine *engine;
    SIZED(understage_options, options, .config_toml = WITH_EXPERTS);
    OK(understage_engine_open(checkpoint, &options, &engine));
    understage_checkpoint_free(checkpoint);
    char out[2][STORED];
    SIZED(understage_rows_request, request, .ids = (uint64_t[]){3, 13}, .id_count = 2, .dtype = UNDERSTAGE_RAW,
          .out = out, .out_bytes = sizeof out);
    OK(understage_rows(engine, &request));
    CHECK(is_stored_row(out[0], 0, 13) && is_stored_row(out[1], 0, 3));

    understage_lease *lease;
    understage_memory memory;
    int32_t slot;
    SIZED(understage_acquire_request, acquire, .layer = 9, .ids = (uint32_t[]){31}, .id_count = 1);
    OK(understage_acquire(engine, &acquire, &slot, 1, &lease));
    OK(understage_lease_plane(lease, (uint32_t)slot, 0, &memory));
    CHECK(is_stored_plane(memory.address, 2, 2, 31));
    understage_lease_free(lease);
    OK(understage_engine_free(engine));

    experts.count = (1ull << 32) + 1;
    FAILS(ARGUMENT, "4294967297 experts", understage_checkpoint_open_raw(NULL, 0, &bank, 1, &checkpoint));
    halves[0].offset = 1ull << 40;
    FAILS(CHECKPOINT, MODEL, understage_checkpoint_open_raw(tables, 1, NULL, 0, &checkpoint));
    tables[1].struct_size = 0;
    FAILS(ARGUMENT, "tables[1]", understage_checkpoint_open_raw(tables, 2, NULL, 0, &checkpoint));
}

void test_checkpoints(void) {
    understage_checkpoint *doubled;
    FAILS(CHECKPOINT, "listed twice", understage_checkpoint_open_with_table(MODEL, MODEL, &doubled));
    contents();
    chunk_experts_and_a_changed_file();
    raw_extents();
}
