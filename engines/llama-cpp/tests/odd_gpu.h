// Makes the first GPU behave oddly, by replacing entries in ggml's private tables of functions.

#include <ggml-backend.h>
#include <string.h>

enum { DEVICE_TYPE = 3, DEVICE_SUPPORTS_OP = 9, TYPE_ALLOCATE = 1, BUFFER_SET_TENSOR = 4 };

static bool (*real_supports_op)(ggml_backend_dev_t, const struct ggml_tensor *);
static ggml_backend_buffer_t (*real_allocate)(ggml_backend_buffer_type_t, size_t);
static void (*real_set_tensor)(ggml_backend_buffer_t, struct ggml_tensor *, const void *, size_t, size_t);
static int allocations_left;

static void *replace(void *table, int entry, void *function) {
    void *before = ((void **)table)[entry];
    ((void **)table)[entry] = function;
    return before;
}

static enum ggml_backend_dev_type is_integrated(ggml_backend_dev_t device) { return GGML_BACKEND_DEVICE_TYPE_IGPU; }

static bool lacks_quantised_products(ggml_backend_dev_t device, const struct ggml_tensor *node) {
    return !(node->op == GGML_OP_MUL_MAT && ggml_is_quantized(node->src[0]->type)) && real_supports_op(device, node);
}

static ggml_backend_buffer_t allocate_few(ggml_backend_buffer_type_t type, size_t bytes) {
    return allocations_left-- > 0 ? real_allocate(type, bytes) : NULL;
}

static void set_half(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, const void *data, size_t offset, size_t bytes) {
    // The tiny models' planes of Q8_0 have this size.
    real_set_tensor(buffer, tensor, data, offset, bytes == 96 * 4 * 34 ? bytes / 2 : bytes);
}

static ggml_backend_buffer_t allocate_lossy(ggml_backend_buffer_type_t type, size_t bytes) {
    ggml_backend_buffer_t buffer = real_allocate(type, bytes);
    real_set_tensor = replace(buffer, BUFFER_SET_TENSOR, set_half);
    return buffer;
}

// `how` is integrated, lacking, lossy, or the number of allocations that succeed. The last two wait for the contexts.
static void make_gpu_odd(const char *how, bool has_contexts) {
    static ggml_backend_dev_t gpu;
    if (!has_contexts) {
        gpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU);
        if (!strcmp(how, "integrated")) replace(gpu, DEVICE_TYPE, is_integrated);
        if (!strcmp(how, "lacking")) real_supports_op = replace(gpu, DEVICE_SUPPORTS_OP, lacks_quantised_products);
    } else if (!strcmp(how, "lossy")) {
        real_allocate = replace(ggml_backend_dev_buffer_type(gpu), TYPE_ALLOCATE, allocate_lossy);
    } else if (sscanf(how, "%d", &allocations_left) == 1) {
        real_allocate = replace(ggml_backend_dev_buffer_type(gpu), TYPE_ALLOCATE, allocate_few);
    }
}
