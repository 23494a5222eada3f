// What the C tests share. They run in a folder that holds model.gguf, from `understage synth deepseek`, and
// judge what is served against that file's bytes.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Padding in a struct would be rubbish to a field that is added later.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"
#include <understage.h>
#pragma GCC diagnostic pop

#define MODEL "model.gguf"
#define WITH_EXPERTS "experts = { slots = 12, cache_mib = 64 }\n"
enum { TABLES = 2, HEADS = 24, WIDTH = 256, STORED = 264, LAYERS = 16, EXPERTS = 32, SLOTS = 12, PLANES = 3 };

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define SIZED(type, name, ...) type name = {.struct_size = sizeof(type), __VA_ARGS__}
#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == UNDERSTAGE_OK)
#define FAILS(kind, words, call) CHECK((call) == UNDERSTAGE_ERROR_##kind && strstr(understage_last_error(), words))

void check(int holds, const char *condition, const char *file, int line);

extern understage_checkpoint *model;
extern const uint32_t TOKENS[5];
extern const understage_sequence PROMPT;

understage_engine *open_engine(const char *toml);
understage_stats stats_of(const understage_engine *engine);
understage_tensor_info tensor_named(const char *name);

// Whether `bytes` are the file's for a row, or for one plane of an expert.
int is_stored_row(const void *bytes, size_t table, uint64_t id);
int is_stored_plane(const void *bytes, uint32_t layer, size_t plane, uint32_t expert);
// Whether `bytes` are the file's for every head of a sequence, with `stride` bytes for each token.
int are_stored_rows(const void *bytes, size_t stride, size_t table, const understage_sequence *sequence);
void stored_row(void *out, size_t table, uint64_t id);

void test_arguments(void);
void test_checkpoints(void);
void test_download(void);
void test_opening(void);
void test_rows(void);
void test_experts(void);
void test_matrix(void);
void test_watching(void);
void test_cuda(void);
