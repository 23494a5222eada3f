// Device memory, page-locked host memory, and copies.

// The real driver takes a pageable source of up to this size along at once, and waits for the stream otherwise.
#define INLINE_BYTES 65536

static void add_range(Context *context, char *start, size_t len, int on_device) {
    Range *range = malloc(sizeof *range);
    *range = (Range){start, len, on_device, 0, context, ranges};
    ranges = range;
    count_objects(context, 1);
}

// Freeing device memory waits for the context. Page-locked memory must be out of use already.
static void remove_range(Context *context, char *start, int on_device) {
    Range *range = find_range(start, 1, on_device), **link = &ranges;
    require(range && range->start == start, "memory is released twice, or was never had");
    require(range->context == context, "memory is released in another context");
    if (on_device) await_context(context);
    require(range->uses == 0, "memory is released while a stream uses it");
    while (is_any_held(context)) pthread_cond_wait(&progressed, &lock);
    while (*link != range) link = &(*link)->next;
    *link = range->next;
    free(range);
    count_objects(context, -1);
    log_destroyed(on_device ? "memory" : "page-locked");
}

int cuMemAlloc_v2(uint64_t *address, size_t len) {
    IN_CONTEXT;
    UNSAFE_IN_CAPTURE;
    require(len > 0, "an allocation is empty");
    void *start;
    if (len > free_bytes(CURRENT->device) || posix_memalign(&start, 256, len)) return OUT_OF_MEMORY;
    // Dirty, but not all of it: that would count against the tests' resident memory.
    memset(start, 0xA5, len < 4096 ? len : 4096);
    add_range(CURRENT, start, len, 1);
    *address = (uint64_t)start ^ DEVICE_TAG;
    return SUCCESS;
}

int cuMemFree_v2(uint64_t address) {
    LOCKED;
    UNSAFE_IN_CAPTURE;
    remove_range(CURRENT, (char *)(address ^ DEVICE_TAG), 1);
    free((char *)(address ^ DEVICE_TAG));
    return OUTCOME;
}

int cuMemHostRegister_v2(char *start, size_t len, unsigned flags) {
    IN_CONTEXT;
    UNSAFE_IN_CAPTURE;
    if (!len || flags > 15) return INVALID_VALUE;
    if (refuses("page-locking")) return OUT_OF_MEMORY;
    for (Range *range = ranges; range; range = range->next)
        require(start >= range->start + range->len || start + len <= range->start, "memory is registered twice");
    add_range(CURRENT, start, len, 0);
    return SUCCESS;
}

int cuMemHostUnregister(char *start) { LOCKED; UNSAFE_IN_CAPTURE; remove_range(CURRENT, start, 0); return OUTCOME; }

int cuMemHostAlloc(void **start, size_t len, unsigned flags) {
    (void)flags;
    IN_CONTEXT;
    UNSAFE_IN_CAPTURE;
    if (refuses("page-locking") || posix_memalign(start, 4096, len)) return OUT_OF_MEMORY;
    add_range(CURRENT, *start, len, 0);
    return SUCCESS;
}

int cuMemFreeHost(char *start) {
    LOCKED;
    UNSAFE_IN_CAPTURE;
    await_context(CURRENT);
    remove_range(CURRENT, start, 0);
    free(start);
    return OUTCOME;
}

// It differs from the host's address, as it may on a real device.
int cuMemHostGetDevicePointer_v2(uint64_t *address, char *start, unsigned flags) {
    IN_CONTEXT;
    require(!flags && find_range(start, 1, 0), "the memory is not page-locked");
    *address = (uint64_t)start ^ MAPPED_TAG;
    return SUCCESS;
}

int cuMemsetD8Async(uint64_t to, unsigned char byte, size_t len, Stream *stream) {
    IN_CONTEXT;
    require(to & DEVICE_TAG, "only device memory is certain to take a memset");
    return enqueue(RESOLVE(stream), (Op){.kind = FILL, .to = to, .len = len, .word = byte});
}

int cuMemcpyHtoDAsync_v2(uint64_t to, const void *from, size_t len, Stream *stream) {
    IN_CONTEXT;
    require(to & DEVICE_TAG, "the destination is not device memory");
    stream = RESOLVE(stream);
    Op op = {.kind = COPY, .to = to, .from = (uint64_t)from, .len = len};
    if (is_pageable(from, len)) {
        require(!stream->capture, "a graph captures the address of pageable memory");
        TRY(len > INLINE_BYTES ? drain(stream) : check_enqueue(stream));
        op.from = (uint64_t)(op.snapshot = memcpy(malloc(len + 1), from, len));
    }
    return enqueue(stream, op);
}

int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t len, Stream *stream) {
    IN_CONTEXT;
    require(from & DEVICE_TAG, "the source is not device memory");
    stream = RESOLVE(stream);
    TRY(enqueue(stream, (Op){.kind = COPY, .to = (uint64_t)to, .from = from, .len = len}));
    return is_pageable(to, len) ? drain(stream) : SUCCESS;
}

int cuMemcpyDtoDAsync_v2(uint64_t to, uint64_t from, size_t len, Stream *stream) {
    IN_CONTEXT;
    require(to & from & DEVICE_TAG, "one end is not device memory");
    return enqueue(RESOLVE(stream), (Op){.kind = COPY, .to = to, .from = from, .len = len});
}

static int finish_default_stream(int status) {
    LOCKED;
    UNSAFE_IN_CAPTURE;
    TRY(drain(RESOLVE(NULL)));
    return status;
}

int cuMemsetD8_v2(uint64_t to, unsigned char byte, size_t len) { return cuMemsetD8Async(to, byte, len, NULL); }
int cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t len) { return finish_default_stream(cuMemcpyHtoDAsync_v2(to, from, len, NULL)); }
int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t len) { return finish_default_stream(cuMemcpyDtoHAsync_v2(to, from, len, NULL)); }
