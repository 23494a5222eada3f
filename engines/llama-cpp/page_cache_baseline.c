// A rival for bench_llama.py: llama.cpp with its page cache used well. As soon as a layer has chosen its experts,
// this evaluation callback has the kernel start to read them all.

#include <fcntl.h>
#include <ggml.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// The kernel cuts a longer request down to the drive's limit.
#define PIECE_BYTES (128 << 10)
#define PLANES 3

struct model {
    int64_t file;
    // For each layer's planes: the offset in the file, and the bytes of one expert.
    int64_t places[][PLANES][2];
};

bool read_chosen_experts(struct ggml_tensor *node, bool is_asking, void *data) {
    static const char name[] = "ffn_moe_topk-";
    if (is_asking) return strncmp(node->name, name, sizeof name - 1) == 0;
    struct model *model = data;
    int layer = atoi(node->name + sizeof name - 1);
    bool is_requested[4096] = {0};
    for (int64_t pair = 0; pair < node->ne[0] * node->ne[1]; pair++) {
        int32_t expert = *(int32_t *)((char *)node->data + pair / node->ne[0] * node->nb[1] + pair % node->ne[0] * node->nb[0]);
        is_requested[expert] = true;
    }
    for (int plane = 0; plane < PLANES; plane++) {
        int64_t offset = model->places[layer][plane][0], bytes = model->places[layer][plane][1];
        for (int expert = 0; expert < 4096; expert++) {
            for (int64_t at = 0; is_requested[expert] && at < bytes; at += PIECE_BYTES) {
                int64_t length = bytes - at < PIECE_BYTES ? bytes - at : PIECE_BYTES;
                posix_fadvise(model->file, offset + expert * bytes + at, length, POSIX_FADV_WILLNEED);
            }
        }
    }
    return true;
}
