// Runs models through llama.cpp's own API, and writes all their logits to standard output.
//
//     logits [OPTION...] MODEL...
//
// Each context takes a prompt and then generates greedily, on a thread of its own.
//
//     -p N     the prompt's tokens (40)         -x N     contexts for each model (1)
//     -n N     tokens to generate (8)           -l FILE  a LoRA
//     -a N     first abort a prompt, at the Nth time that the abort callback is asked
//     -w       first warm up                    -e       look at every node, as llama-imatrix does
//     -r       repack weights, as llama.cpp does by default, and take fixed tokens in place of the likeliest
//     -g       put the layers on the GPU, and take fixed tokens too
//     -c       keep the experts on the host, as --cpu-moe does
//     -o HOW   make the GPU odd, as odd_gpu.h describes

#include <llama.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "odd_gpu.h"

#define MAX_RUNS 8

// Earlier versions lack the first, and later ones the second.
__attribute__((weak)) int32_t llama_set_adapters_lora(struct llama_context *, struct llama_adapter_lora **, size_t, float *);
__attribute__((weak)) void llama_set_warmup(struct llama_context *context, bool is_on);

static int prompt_tokens = 40, new_tokens = 8, abort_at;
static bool warms_up, repacks, uses_gpu, keeps_experts;

struct run {
    struct llama_context *context;
    int vocabulary, seed, abort_checks;
    float *logits;
};

static void require(bool holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "logits: %s\n", what);
    exit(1);
}

static bool wants_abort(void *run) { return ++((struct run *)run)->abort_checks >= abort_at; }

static bool look_at_node(struct ggml_tensor *node, bool is_asking, void *data) {
    (void)node, (void)is_asking, (void)data;
    return true;
}

static void forget(struct run *run) { llama_memory_clear(llama_get_memory(run->context), true); }

static void *generate(void *argument) {
    struct run *run = argument;
    llama_token *prompt = malloc(prompt_tokens * sizeof *prompt);
    for (int i = 0; i < prompt_tokens; i++) prompt[i] = (i * i * 31 + i * 7 + run->seed * 101 + 3) % run->vocabulary;
    struct llama_batch batch = llama_batch_get_one(prompt, prompt_tokens);
    if (warms_up) {
        llama_set_warmup(run->context, true);
        require(llama_decode(run->context, llama_batch_get_one(prompt, 2)) == 0, "the warm-up failed");
        llama_set_warmup(run->context, false);
        forget(run);
    }
    if (abort_at) {
        llama_set_abort_callback(run->context, wants_abort, run);
        require(llama_decode(run->context, batch) == 2, "the prompt was not aborted");
        llama_set_abort_callback(run->context, NULL, NULL);
        forget(run);
    }
    llama_token next;
    for (int step = 0; step <= new_tokens; step++) {
        require(llama_decode(run->context, batch) == 0, "llama_decode failed");
        float *logits = run->logits + step * run->vocabulary;
        memcpy(logits, llama_get_logits_ith(run->context, -1), run->vocabulary * sizeof *logits);
        next = 0;
        for (int token = 1; token < run->vocabulary; token++) next = logits[token] > logits[next] ? token : next;
        // A random model would repeat one token, and with it the routing.
        next = (next + step) % run->vocabulary;
        // Logits that differ a little might choose another token, and then could not be compared.
        if (repacks || uses_gpu) next = prompt[step % prompt_tokens];
        batch = llama_batch_get_one(&next, 1);
    }
    free(prompt);
    return NULL;
}

int main(int count, char **arguments) {
    int contexts = 1;
    const char *lora = NULL, *oddity = NULL;
    struct llama_context_params settings = llama_context_default_params();
    for (int flag; (flag = getopt(count, arguments, "p:n:x:l:a:o:wergc")) != -1;) {
        if (flag == 'p') prompt_tokens = atoi(optarg);
        if (flag == 'n') new_tokens = atoi(optarg);
        if (flag == 'x') contexts = atoi(optarg);
        if (flag == 'l') lora = optarg;
        if (flag == 'a') abort_at = atoi(optarg);
        if (flag == 'w') warms_up = true;
        if (flag == 'r') repacks = true;
        if (flag == 'g') uses_gpu = true;
        if (flag == 'c') keeps_experts = true;
        if (flag == 'o') oddity = optarg;
        if (flag == 'e') settings.cb_eval = look_at_node;
    }
    settings.n_ctx = prompt_tokens + new_tokens < 256 ? 256 : 1024;
    // Software Vulkan takes seconds over it.
    if (getenv("GGML_VK_VISIBLE_DEVICES")) settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    settings.n_threads = settings.n_threads_batch = 2;
    ggml_backend_load_all();
    llama_backend_init();
    if (oddity) make_gpu_odd(oddity, false);
    struct llama_model_params loading = llama_model_default_params();
    // Repacked weights round differently.
    loading.use_extra_bufts = repacks;
    loading.n_gpu_layers = uses_gpu ? 99 : 0;
    struct llama_model_tensor_buft_override on_host[] = {{"_exps", ggml_backend_cpu_buffer_type()}, {NULL, NULL}};
    if (keeps_experts) loading.tensor_buft_overrides = on_host;

    struct run runs[MAX_RUNS] = {0};
    struct llama_model *models[MAX_RUNS];
    int run_count = 0, model_count = count - optind;
    require(model_count * contexts <= MAX_RUNS, "too many contexts");
    for (int i = 0; i < model_count; i++) {
        models[i] = llama_model_load_from_file(arguments[optind + i], loading);
        require(models[i], "cannot load the model");
        for (int seed = 0; seed < contexts; seed++) {
            struct run *run = &runs[run_count++];
            run->seed = seed;
            run->vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(models[i]));
            run->logits = calloc((new_tokens + 1) * run->vocabulary, sizeof(float));
            run->context = llama_init_from_model(models[i], settings);
            require(run->context, "cannot make a context");
            if (!lora) continue;
            struct llama_adapter_lora *adapter = llama_adapter_lora_init(models[i], lora);
            float scale = 1;
            require(adapter && llama_set_adapters_lora(run->context, &adapter, 1, &scale) == 0, "cannot use the LoRA");
        }
    }
    if (oddity) make_gpu_odd(oddity, true);
    pthread_t threads[MAX_RUNS];
    for (int i = 0; i < run_count; i++) pthread_create(&threads[i], NULL, generate, &runs[i]);
    for (int i = 0; i < run_count; i++) {
        pthread_join(threads[i], NULL);
        fwrite(runs[i].logits, sizeof(float), (new_tokens + 1) * runs[i].vocabulary, stdout);
        llama_free(runs[i].context);
    }
    for (int i = 0; i < model_count; i++) llama_model_free(models[i]);
    return 0;
}
