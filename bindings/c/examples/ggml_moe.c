// One MoE layer in ggml whose experts are in Understage's slots, checked against the same graph over the whole
// tensors.
//
//     understage synth deepseek moe.gguf --expert-layers 1 --top-k 4 --hidden 512
//     ./ggml_moe moe.gguf scratch.gguf
//
// It serves from scratch.gguf, a copy that it makes, so that it can end by truncating that file to make reads fail.

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <gguf.h>
#include <understage.h>

enum { GATE, UP, DOWN, PLANES };
enum { TOKENS = 3, STEPS = 40 };

typedef struct ggml_tensor Tensor;

// Weights of every expert, or of those in the slots.
typedef struct {
    struct ggml_context *context;
    ggml_backend_buffer_t buffer;
    Tensor *planes[PLANES];
} Weights;

// What the graph's callback shares with the code that runs the graph.
typedef struct {
    understage_engine *engine;
    uint32_t layer;
    understage_lease *lease;
    understage_status status;
    char message[512];
} Store;

typedef struct {
    struct ggml_context *context;
    ggml_backend_buffer_t buffer;
    struct ggml_cgraph *graph;
    Tensor *input, *logits, *lookup_ids, *output;
} Layer;

static void require(int holds, const char *fault) {
    if (holds) return;
    fprintf(stderr, "ggml_moe: %s\n", fault);
    exit(1);
}

static void check(understage_status status) { require(status == UNDERSTAGE_OK, understage_last_error()); }

static struct ggml_context *new_context(void) {
    return ggml_init((struct ggml_init_params){64 * ggml_tensor_overhead() + ggml_graph_overhead(), NULL, true});
}

// Runs inside the graph, between the router and the experts.
static void ids_to_slots(Tensor *slots, const Tensor *ids, int thread, int threads, void *data) {
    (void)threads;
    if (thread != 0) return;
    Store *store = data;
    size_t count = (size_t)ggml_nelements(ids);
    understage_acquire_request request = {
        .struct_size = sizeof request, .layer = store->layer, .ids = ids->data, .id_count = count};
    // A graph cannot stop halfway. After a failure every slot id is 0, so the rest of it stays in bounds.
    store->status = understage_acquire(store->engine, &request, slots->data, count, &store->lease);
    // The message belongs to this thread, which may be one of ggml's.
    if (store->status != UNDERSTAGE_OK) snprintf(store->message, sizeof store->message, "%s", understage_last_error());
}

// With a store, `weights` are its slots.
static Layer build_layer(ggml_backend_t backend, const Weights *weights, const understage_bank_info *bank,
                         Store *store) {
    struct ggml_context *c = new_context();
    Layer layer = {.context = c, .graph = ggml_new_graph(c)};
    layer.input = ggml_new_tensor_3d(c, GGML_TYPE_F32, weights->planes[GATE]->ne[0], 1, TOKENS);
    layer.logits = ggml_new_tensor_2d(c, GGML_TYPE_F32, bank->experts, TOKENS);

    Tensor *probabilities = ggml_soft_max(c, layer.logits);
    Tensor *ids = ggml_cont(c, ggml_argsort_top_k(c, probabilities, (int)bank->top_k));
    // Only the three matrix products take slot ids. The routing weights are looked up by the original ones.
    Tensor *routing = ggml_get_rows(c, ggml_reshape_3d(c, probabilities, 1, bank->experts, TOKENS), ids);
    layer.lookup_ids = store ? ggml_map_custom1(c, ids, ids_to_slots, 1, store) : ids;

    Tensor *gate = ggml_mul_mat_id(c, weights->planes[GATE], layer.input, layer.lookup_ids);
    Tensor *up = ggml_mul_mat_id(c, weights->planes[UP], layer.input, layer.lookup_ids);
    Tensor *down = ggml_mul_mat_id(c, weights->planes[DOWN], ggml_swiglu_split(c, gate, up), layer.lookup_ids);
    layer.output = ggml_sum_rows(c, ggml_cont(c, ggml_transpose(c, ggml_mul(c, down, routing))));

    ggml_build_forward_expand(layer.graph, layer.output);
    layer.buffer = ggml_backend_alloc_ctx_tensors(c, backend);
    require(layer.buffer != NULL, "cannot allocate the graph");
    return layer;
}

// Waits for the kernels, and only then releases the lease. The store's status says whether the output is valid.
static void run_layer(ggml_backend_t backend, Layer *layer, Store *store, unsigned seed) {
    Tensor *inputs[] = {layer->input, layer->logits};
    for (int index = 0; index < 2; index++)
        for (int64_t at = 0; at < ggml_nelements(inputs[index]); at++)
            ((float *)inputs[index]->data)[at] = (float)rand_r(&seed) / (float)RAND_MAX * 2 - 1;
    require(ggml_backend_graph_compute(backend, layer->graph) == GGML_STATUS_SUCCESS, "the graph failed");
    ggml_backend_synchronize(backend);
    if (!store) return;
    understage_lease_free(store->lease);
    store->lease = NULL;
}

// Asks the backend about the exact operation that will run, on a weight of this type in a buffer of this type.
static bool runs_experts(ggml_backend_dev_t device, ggml_backend_buffer_type_t type, const Weights *weights,
                         int top_k) {
    bool supported = true;
    ggml_backend_buffer_t empty = ggml_backend_buft_alloc_buffer(type, 0);
    struct ggml_context *c = new_context();
    for (int plane = 0; plane < PLANES; plane++) {
        Tensor *weight = ggml_dup_tensor(c, weights->planes[plane]);
        weight->buffer = empty;
        Tensor *input = ggml_new_tensor_3d(c, GGML_TYPE_F32, weight->ne[0], top_k, TOKENS);
        Tensor *ids = ggml_new_tensor_2d(c, GGML_TYPE_I32, top_k, TOKENS);
        supported = supported && ggml_backend_dev_supports_op(device, ggml_mul_mat_id(c, weight, input, ids));
    }
    ggml_free(c);
    ggml_backend_buffer_free(empty);
    return supported;
}

// The engine writes stored bytes straight into host memory. That rules out any buffer type that is not plain
// host memory, such as the CPU's repacking ones, whatever operations it supports.
static ggml_backend_dev_t choose_device(const Weights *slots, int top_k) {
    for (size_t index = 0; index < ggml_backend_dev_count(); index++) {
        ggml_backend_dev_t device = ggml_backend_dev_get(index);
        ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(device);
        bool suits = ggml_backend_buft_is_host(type) && runs_experts(device, type, slots, top_k);
        printf("%s %s the experts in a %s buffer\n", ggml_backend_dev_name(device), suits ? "runs" : "cannot run",
               ggml_backend_buft_name(type));
        if (suits) return device;
    }
    require(false, "no backend runs ggml_mul_mat_id on these types in host memory");
    return NULL;
}

// A tensor for each slot array of the plan. A synthetic checkpoint's layers are alike, so they share one pool.
static Weights describe_slots(const understage_checkpoint *checkpoint, const understage_options *options) {
    Weights slots = {.context = new_context()};
    understage_plan *plan;
    understage_plan_info totals = {.struct_size = sizeof totals};
    check(understage_plan_new(checkpoint, options, &plan));
    check(understage_plan_describe(plan, &totals));
    require(totals.slot_array_count == PLANES, "expected gate, up and down tensors that are alike in every layer");
    for (size_t index = 0; index < PLANES; index++) {
        understage_slot_array array = {.struct_size = sizeof array};
        understage_plane_info plane = {.struct_size = sizeof plane};
        check(understage_plan_slot_array(plan, index, &array));
        check(understage_checkpoint_plane(checkpoint, 0, array.plane, &plane));
        int type = 0;
        while (type < GGML_TYPE_COUNT && (!ggml_type_name(type) || strcasecmp(ggml_type_name(type), plane.encoding)))
            type++;
        require(type < GGML_TYPE_COUNT && plane.dimension_count == 2, "expected matrices of a type that ggml knows");
        Tensor *tensor = ggml_new_tensor_3d(slots.context, type, plane.shape[1], plane.shape[0], array.slots);
        slots.planes[index] = ggml_set_name(tensor, plane.tensor);
        printf("%s: %zu slots of %s\n", plane.tensor, array.slots, plane.encoding);
    }
    understage_plan_free(plan);
    return slots;
}

static void allocate(Weights *weights, ggml_backend_dev_t device) {
    weights->buffer = ggml_backend_alloc_ctx_tensors_from_buft(weights->context, ggml_backend_dev_buffer_type(device));
    require(weights->buffer != NULL, "cannot allocate the weights");
    ggml_backend_buffer_clear(weights->buffer, 0);
}

// The whole tensors, for reference. ggml's own parser finds them in the file.
static Weights load_whole(const char *path, const Weights *slots, ggml_backend_dev_t device) {
    struct ggml_context *listed;
    struct gguf_context *gguf = gguf_init_from_file(path, (struct gguf_init_params){.no_alloc = true, .ctx = &listed});
    FILE *file = fopen(path, "rb");
    require(gguf && file, "ggml cannot read the checkpoint");
    Weights whole = {.context = new_context()};
    for (int plane = 0; plane < PLANES; plane++)
        whole.planes[plane] = ggml_dup_tensor(whole.context, ggml_get_tensor(listed, slots->planes[plane]->name));
    allocate(&whole, device);
    for (int plane = 0; plane < PLANES; plane++) {
        size_t offset = gguf_get_tensor_offset(gguf, gguf_find_tensor(gguf, slots->planes[plane]->name));
        fseek(file, (long)(gguf_get_data_offset(gguf) + offset), SEEK_SET);
        Tensor *tensor = whole.planes[plane];
        require(fread(tensor->data, ggml_nbytes(tensor), 1, file) == 1, "a tensor is cut short");
    }
    fclose(file);
    gguf_free(gguf);
    ggml_free(listed);
    return whole;
}

static void copy_file(const char *from_path, const char *to_path) {
    FILE *from = fopen(from_path, "rb");
    require(from != NULL, "cannot open the checkpoint");
    FILE *to = fopen(to_path, "wbx");
    require(to != NULL, "cannot create the scratch file, which must not exist");
    char block[1 << 16];
    for (size_t bytes; (bytes = fread(block, 1, sizeof block, from)) > 0;) fwrite(block, 1, bytes, to);
    require(!ferror(from) && !ferror(to) && !fclose(from) && !fclose(to), "cannot copy the checkpoint");
}

static void compare_through_evictions(ggml_backend_t backend, Layer *served, Layer *reference, Store *store,
                                      int64_t slots) {
    for (unsigned step = 0; step < STEPS; step++) {
        run_layer(backend, served, store, step);
        require(store->status == UNDERSTAGE_OK, store->message);
        run_layer(backend, reference, NULL, step);
        require(!memcmp(served->output->data, reference->output->data, ggml_nbytes(served->output)),
                "the outputs differ");
        for (int64_t at = 0; at < ggml_nelements(served->output); at++)
            require(isnormal(((float *)served->output->data)[at]), "zeros or NaNs would be equal whatever was served");
    }
    understage_stats stats = {.struct_size = sizeof stats};
    check(understage_engine_stats(store->engine, &stats));
    require(stats.expert_misses > (uint64_t)slots, "nothing was evicted");
    printf("%d steps are bit-equal, through %" PRIu64 " hits and %" PRIu64 " evictions\n", STEPS,
           stats.expert_requests - stats.expert_misses, stats.expert_misses - (uint64_t)slots);
}

static void survive_a_failed_read(ggml_backend_t backend, Layer *served, Store *store, const char *path) {
    require(!truncate(path, 0), "cannot truncate the scratch file");
    for (unsigned step = STEPS; step < 2 * STEPS && store->status == UNDERSTAGE_OK; step++)
        run_layer(backend, served, store, step);
    require(store->status == UNDERSTAGE_ERROR_IO, "the failed read was not reported");
    for (int64_t at = 0; at < ggml_nelements(served->lookup_ids); at++)
        require(((int32_t *)served->lookup_ids->data)[at] == 0, "a slot id is not 0 after a failure");
    printf("after a failed read the graph ran on slot 0, and its output is discarded: %s\n", store->message);
}

int main(int argc, char **argv) {
    require(argc == 3, "usage: ggml_moe CHECKPOINT.gguf SCRATCH_FILE");
    copy_file(argv[1], argv[2]);
    understage_checkpoint *checkpoint;
    understage_bank_info bank = {.struct_size = sizeof bank};
    check(understage_checkpoint_open(argv[2], &checkpoint));
    check(understage_checkpoint_bank(checkpoint, 0, &bank));

    char toml[128];
    snprintf(toml, sizeof toml, "rows.enabled = false\nexperts = { slots = %u, cache_mib = 1024, sharing = 'pool' }",
             TOKENS * bank.top_k);
    understage_options options = {.struct_size = sizeof options, .config_toml = toml};
    Weights slots = describe_slots(checkpoint, &options);
    ggml_backend_load_all();
    ggml_backend_dev_t device = choose_device(&slots, (int)bank.top_k);
    allocate(&slots, device);

    // ggml owns the slots' memory, and the engine fills it.
    understage_memory memory[PLANES];
    for (int plane = 0; plane < PLANES; plane++)
        memory[plane] = (understage_memory){slots.planes[plane]->data, ggml_nbytes(slots.planes[plane])};
    options.slot_memory = memory;
    options.slot_memory_count = PLANES;
    Store store = {.layer = bank.layer};
    check(understage_engine_open(checkpoint, &options, &store.engine));
    understage_checkpoint_free(checkpoint);

    ggml_backend_t backend = ggml_backend_dev_init(device, NULL);
    Weights whole = load_whole(argv[1], &slots, device);
    Layer served = build_layer(backend, &slots, &bank, &store), reference = build_layer(backend, &whole, &bank, NULL);
    compare_through_evictions(backend, &served, &reference, &store, slots.planes[GATE]->ne[2]);
    survive_a_failed_read(backend, &served, &store, argv[2]);

    // Free the engine before the memory that it writes to.
    check(understage_engine_free(store.engine));
    ggml_backend_buffer_t buffers[] = {served.buffer, reference.buffer, slots.buffer, whole.buffer};
    struct ggml_context *contexts[] = {served.context, reference.context, slots.context, whole.context};
    for (int index = 0; index < 4; index++) {
        ggml_backend_buffer_free(buffers[index]);
        ggml_free(contexts[index]);
    }
    ggml_backend_free(backend);
    unlink(argv[2]);
    return 0;
}
