// Expands a batch's distinct stored rows into the destination, one block per output row.
// FP8 values come from the host decoder's own tables, so the two agree bit for bit.
// It stays within plain C, because the tests' fake driver compiles it for the CPU.

// Mirrors `ExpandArguments` in link.rs.
typedef struct {
    const unsigned char *staged;
    const unsigned int *index;
    const unsigned short *values;
    unsigned char *out;
    unsigned long long stride;
    unsigned int heads;
    unsigned int row_bytes;
    unsigned int width;
    unsigned int codec;
    unsigned int value_bytes;
} ExpandArguments;

enum { CODEC_RAW, CODEC_BF16, CODEC_FP8, CODEC_FP8_BLOCKS };
#define BLANK_ROW 0xFFFFFFFFu

#ifdef __cplusplus
extern "C"
#endif
__global__ void expand_rows(ExpandArguments a) {
    unsigned int source = a.index[blockIdx.x];
    const unsigned char *row = a.staged + (unsigned long long)source * a.row_bytes;
    unsigned char *out = a.out + (blockIdx.x / a.heads) * a.stride +
                         (unsigned long long)(blockIdx.x % a.heads) * a.width * a.value_bytes;

    for (unsigned int i = threadIdx.x; i < a.width; i += blockDim.x) {
        unsigned int bits;
        if (source == BLANK_ROW) {
            bits = 0;
        } else if (a.codec == CODEC_RAW) {
            bits = row[i];
        } else if (a.codec == CODEC_BF16) {
            bits = row[2 * i] | (row[2 * i + 1] << 8);
        } else if (a.codec == CODEC_FP8) {
            bits = a.values[row[i]];
        } else {
            bits = a.values[row[a.width + i / 32] * 256 + row[i]];
        }

        if (a.value_bytes == 1) {
            out[i] = (unsigned char)bits;
        } else if (a.value_bytes == 2) {
            ((unsigned short *)out)[i] = (unsigned short)bits;
        } else {
            ((unsigned int *)out)[i] = bits << 16;
        }
    }
}
