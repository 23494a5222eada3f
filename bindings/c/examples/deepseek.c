// The calls that an application like llama.cpp makes for DeepSeek V4.1: at load, for a prompt, and for each new
// token.
//
//     understage synth deepseek model.gguf --expert-layers 16 --top-k 6
//     ./deepseek model.gguf 'experts = { slots = 12, cache_mib = 64 }'
//
// There are no dense weights here. The `model_` functions stand where the application's router, kernels and
// sampler would, and fold every byte that they are served into a state that picks the next routes and tokens.
// So the tokens that it prints are the same under any configuration.

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include <understage.h>

enum { PROMPT_TOKENS = 48, NEW_TOKENS = 16, TABLES = 2, MOST_TOP_K = 16 };

typedef struct {
    understage_table_info info;
    uint16_t *rows; // [token][head][value], as BF16
    size_t token_bytes;
    uint64_t ticket;
} Engram;

typedef struct {
    understage_engine *engine;
    Engram engrams[TABLES];
    understage_bank_info *banks;
    size_t bank_count;
    uint32_t layers;
    uint64_t state;
} Model;

static void check(understage_status status) {
    if (status == UNDERSTAGE_OK) return;
    fprintf(stderr, "deepseek: %s\n", understage_last_error());
    exit(1);
}

static void require(int holds, const char *fault) {
    if (holds) return;
    fprintf(stderr, "deepseek: %s\n", fault);
    exit(1);
}

static uint64_t digest(uint64_t seed, const void *start, size_t bytes) {
    for (const uint8_t *byte = start; bytes--; byte++) seed = (seed ^ *byte) * 0x100000001B3;
    return seed;
}

static uint32_t draw(Model *model, uint32_t below) {
    model->state = model->state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(model->state >> 33) % below;
}

// Gives each token `top_k` distinct experts.
static void model_route(Model *model, const understage_bank_info *bank, size_t tokens, uint32_t *ids) {
    for (size_t token = 0; token < tokens; token++) {
        uint32_t first = draw(model, bank->experts);
        for (uint32_t rank = 0; rank < bank->top_k; rank++) *ids++ = (first + rank) % bank->experts;
    }
}

// Runs the token and expert pairs whose expert is in this lease. Results are added, so waves may come in any order.
static void model_experts(Model *model, const understage_bank_info *bank, const understage_lease *lease,
                          const uint32_t *ids, size_t id_count) {
    understage_lease_info held = {.struct_size = sizeof held};
    check(understage_lease_describe(lease, &held));
    for (size_t index = 0; index < held.count; index++) {
        uint64_t output = 0;
        for (size_t plane = 0; plane < bank->plane_count; plane++) { // gate, up, down
            understage_memory weights;
            check(understage_lease_plane(lease, held.slots[index], plane, &weights));
            output = digest(output, weights.address, weights.bytes);
        }
        for (size_t pair = 0; pair < id_count; pair++)
            if (ids[pair] == held.ids[index]) model->state += output * (pair + 1);
    }
}

static void model_engram(Model *model, const Engram *engram, size_t tokens) {
    model->state = digest(model->state, engram->rows, tokens * engram->token_bytes);
}

static uint32_t model_sample(Model *model) { return draw(model, model->engrams[0].info.vocab_size); }

static void load(Model *model, const char *path, const char *configuration) {
    understage_checkpoint *checkpoint;
    understage_checkpoint_info contents = {.struct_size = sizeof contents};
    check(understage_checkpoint_open(path, &checkpoint));
    check(understage_checkpoint_describe(checkpoint, &contents));
    require(contents.table_count == TABLES && contents.bank_count > 0, "expected two Engram tables, and experts");

    // The application's own loader must not allocate, map or prefetch these.
    uint64_t skipped = 0;
    for (size_t index = 0; index < contents.external_tensor_count; index++) {
        understage_tensor_info tensor = {.struct_size = sizeof tensor};
        check(understage_checkpoint_external_tensor(checkpoint, index, &tensor));
        skipped += tensor.bytes;
    }
    printf("the loader skips %zu tensors, %" PRIu64 " bytes\n", contents.external_tensor_count, skipped);

    for (size_t table = 0; table < TABLES; table++) {
        Engram *engram = &model->engrams[table];
        engram->info.struct_size = sizeof engram->info;
        check(understage_checkpoint_table(checkpoint, table, &engram->info));
        engram->token_bytes = engram->info.heads * engram->info.width * sizeof *engram->rows;
        engram->rows = calloc(PROMPT_TOKENS, engram->token_bytes);
        require(engram->rows != NULL, "out of memory");
        if (engram->info.layer >= model->layers) model->layers = engram->info.layer + 1;
    }
    model->bank_count = contents.bank_count;
    model->banks = calloc(model->bank_count, sizeof *model->banks);
    require(model->banks != NULL, "out of memory");
    for (size_t index = 0; index < model->bank_count; index++) {
        understage_bank_info *bank = &model->banks[index];
        bank->struct_size = sizeof *bank;
        check(understage_checkpoint_bank(checkpoint, index, bank));
        require(bank->top_k >= 1 && bank->top_k <= MOST_TOP_K, "expected 1 to 16 experts for each token");
        if (bank->layer >= model->layers) model->layers = bank->layer + 1;
    }

    understage_options options = {.struct_size = sizeof options, .config_toml = configuration};
    check(understage_engine_open(checkpoint, &options, &model->engine));
    understage_checkpoint_free(checkpoint);
}

static void run_experts(Model *model, const understage_bank_info *bank, size_t tokens) {
    uint32_t ids[PROMPT_TOKENS * MOST_TOP_K];
    model_route(model, bank, tokens, ids);
    understage_acquire_request request = {
        .struct_size = sizeof request, .layer = bank->layer, .ids = ids, .id_count = tokens * bank->top_k};
    understage_lease *lease;

    if (tokens == 1) {
        // ggml_mul_mat_id would take `slots` in place of the ids: see ggml_moe.c.
        int32_t slots[MOST_TOP_K];
        check(understage_acquire(model->engine, &request, slots, request.id_count, &lease));
        model_experts(model, bank, lease, ids, request.id_count);
        understage_lease_free(lease); // only once the layer's kernels have finished
        return;
    }

    // A prompt uses more experts than there are slots. The next wave loads while this one is computed.
    understage_waves *waves;
    check(understage_waves_start(model->engine, &request, &waves));
    for (;;) {
        check(understage_waves_next(waves, &lease));
        if (!lease) break;
        model_experts(model, bank, lease, ids, request.id_count);
        understage_lease_free(lease);
    }
    understage_waves_free(waves);
}

// One forward pass over the `count` tokens that follow the first `past`.
static void step(Model *model, const uint32_t *tokens, size_t past, size_t count) {
    // Rows depend only on tokens, so both tables' reads start now, and run beside the layers before theirs.
    understage_sequence sequence = {
        .history = tokens, .history_count = past, .tokens = tokens + past, .token_count = count};
    for (size_t table = 0; table < TABLES; table++) {
        Engram *engram = &model->engrams[table];
        understage_gather_request request = {
            .struct_size = sizeof request,
            .sequences = &sequence,
            .sequence_count = 1,
            .dtype = UNDERSTAGE_BF16,
            .tables = &table,
            .table_count = 1,
            .out = engram->rows,
            .out_bytes = count * engram->token_bytes,
        };
        check(understage_submit_gather(model->engine, &request, &engram->ticket));
    }

    size_t bank = 0;
    for (uint32_t layer = 0; layer < model->layers; layer++) {
        for (Engram *engram = model->engrams; engram < model->engrams + TABLES; engram++) {
            if (engram->info.layer != layer) continue;
            check(understage_wait_for(model->engine, engram->ticket, UNDERSTAGE_FOREVER, NULL));
            model_engram(model, engram, count);
        }
        if (bank < model->bank_count && model->banks[bank].layer == layer)
            run_experts(model, &model->banks[bank++], count);
    }
}

int main(int argc, char **argv) {
    require(argc == 3, "usage: deepseek CHECKPOINT CONFIGURATION_TOML_TEXT");
    Model model = {0};
    load(&model, argv[1], argv[2]);

    uint32_t tokens[PROMPT_TOKENS + NEW_TOKENS];
    for (size_t position = 0; position < PROMPT_TOKENS; position++) tokens[position] = model_sample(&model);
    step(&model, tokens, 0, PROMPT_TOKENS);

    printf("tokens:");
    for (size_t position = PROMPT_TOKENS; position < PROMPT_TOKENS + NEW_TOKENS; position++) {
        tokens[position] = model_sample(&model);
        printf(" %" PRIu32, tokens[position]);
        // To roll back, or to fork a sequence, pass another history. No call is needed.
        step(&model, tokens, position, 1);
    }

    understage_stats stats = {.struct_size = sizeof stats};
    check(understage_engine_stats(model.engine, &stats));
    printf("\n%" PRIu64 " of %" PRIu64 " experts missed; %" PRIu64 " bytes in %" PRIu64 " reads\n", stats.expert_misses,
           stats.expert_requests, stats.bytes_read, stats.reads);

    check(understage_engine_free(model.engine));
    for (size_t table = 0; table < TABLES; table++) free(model.engrams[table].rows);
    free(model.banks);
    return 0;
}
