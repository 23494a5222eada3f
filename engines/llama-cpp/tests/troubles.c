// Preloaded into llama-server. While $TROUBLES/disk exists, reads fail. Once $TROUBLES/gpu does, the GPU is full.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "odd_gpu.h"

static bool has_trouble(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("TROUBLES"), name);
    return access(path, F_OK) == 0;
}

ssize_t pread64(int file, void *bytes, size_t count, off64_t offset) {
    if (has_trouble("disk")) return errno = EIO, -1;
    return ((typeof(&pread64))dlsym(RTLD_NEXT, "pread64"))(file, bytes, count, offset);
}

int32_t llama_decode(struct llama_context *context, struct llama_batch batch) {
    if (!real_allocate && has_trouble("gpu")) make_gpu_odd("0", false), make_gpu_odd("0", true);
    return ((typeof(&llama_decode))dlsym(RTLD_NEXT, "llama_decode"))(context, batch);
}
