// Expands a batch's distinct stored rows into the destination, one block per output row.
// Every value has the bits that src/codec gives it on the host; FP8 comes from the host's own tables.
// It stays within plain C, because the tests' fake driver compiles it for the CPU.

// A graph gate's count of lines, which is known only when the graph runs. The other fields report to the CPU.
// Mirrors the cells in doorbell/mod.rs.
typedef struct { unsigned int lines, overflowed, unannounced, flag_down; } Tally;
#define NO_STEP 0xFFFFFFFFu
#define FAILED_STEP 0xFFFFFFFEu
#define RAISED 1u

// Mirrors `ExpandArguments` in kernel.rs.
typedef struct {
    const unsigned char *staged;
    const unsigned int *index;
    const unsigned short *values;
    unsigned char *out;
    Tally *tally;
    const unsigned int *flag;
    unsigned long long stride;
    unsigned int heads;
    unsigned int row_bytes;
    unsigned int width;
    unsigned int codec;
    unsigned int value_bytes;
    float scale;
} ExpandArguments;

// Mirrors `Codec::kernel_number`.
enum {
    CODEC_RAW, CODEC_BF16, CODEC_FP8, CODEC_FP8_BLOCKS, CODEC_NVFP4,
    CODEC_F32, CODEC_F16, CODEC_Q8_0, CODEC_Q4_0, CODEC_Q4_1, CODEC_Q5_0, CODEC_Q5_1, CODEC_IQ4_NL,
    CODEC_MXFP4, CODEC_Q2_K, CODEC_Q3_K, CODEC_Q4_K, CODEC_Q5_K, CODEC_Q6_K, CODEC_IQ4_XS,
    CODEC_FP8_ROW_BF16, CODEC_FP8_ROW_F32, CODEC_MXFP8, CODEC_FP4_BLOCKS
};
// Added to a codec whose values are multiplied by the table's scale.
#define SCALED 256u
#define BLANK_ROW 0xFFFFFFFFu
// The rows of a step that failed have every bit set, which is a NaN in BF16, f32 and FP8.
#define FAILED_ROW 0xFFFFFFFEu
#define QUIET_NAN 0x7FC00000u
#define INFINITE 0x7F800000u

typedef union { unsigned int bits; float number; } Word;

static __device__ float from_bits(unsigned int bits) { Word word; word.bits = bits; return word.number; }
static __device__ unsigned int to_bits(float number) { Word word; word.number = number; return word.bits; }
static __device__ int is_nan(unsigned int bits) { return (bits & 0x7FFFFFFFu) > INFINITE; }

// Processors disagree on the bits of a NaN that arithmetic produced.
static __device__ unsigned int result_bits(float number) {
    return is_nan(to_bits(number)) ? QUIET_NAN : to_bits(number);
}

// Byte by byte, because a row may start anywhere.
static __device__ unsigned int load_16(const unsigned char *at) { return at[0] | at[1] << 8; }

static __device__ int field(unsigned int byte, unsigned int shift, unsigned int count) {
    return byte >> shift & ((1u << count) - 1);
}

static __device__ unsigned int widen_f16(unsigned int bits) {
    unsigned int magnitude = bits & 0x7FFF, sign = (bits & 0x8000) << 16;
    if (magnitude < 0x400) return sign | to_bits((float)magnitude * (1.0f / 16777216.0f));
    return sign | (magnitude < 0x7C00 ? (magnitude + (112 << 10)) << 13 : magnitude << 13 | INFINITE);
}

static __device__ float f16_at(const unsigned char *at) { return from_bits(widen_f16(load_16(at))); }

static __device__ float e4m3(unsigned int code) {
    unsigned int magnitude = code & 0x7F;
    if (magnitude == 0x7F) return from_bits(QUIET_NAN);
    unsigned int bits = magnitude < 8 ? to_bits((float)magnitude * (1.0f / 512.0f)) : (magnitude + (120 << 3)) << 20;
    return from_bits((code & 0x80) << 24 | bits);
}

// The product is an f32, and then a BF16.
static __device__ unsigned int fp8_row(unsigned int code, unsigned int scale_bits) {
    unsigned int bits = result_bits(e4m3(code) * from_bits(scale_bits));
    return (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000u;
}

// Twice the magnitude of an E2M1 code.
static __device__ int doubled_e2m1(int code) { return field(0xC8643210u, (code & 7) * 4, 4); }

static __device__ float e2m1_at(const unsigned char *row, unsigned int column) {
    int code = field(row[column / 2], column % 2 * 4, 4);
    float magnitude = (float)doubled_e2m1(code) * 0.5f;
    return code & 8 ? -magnitude : magnitude;
}

static __device__ float e8m0(unsigned int scale) {
    return from_bits(scale == 0xFF ? QUIET_NAN : scale == 0 ? 0x400000u : scale << 23);
}

static __device__ int nibble(const unsigned char *codes, unsigned int lane) {
    return field(codes[lane % 16], lane / 16 * 4, 4);
}

static __device__ int five_bits(const unsigned char *high, unsigned int lane) {
    return nibble(high + 4, lane) + 16 * field(high[lane / 8], lane % 8, 1);
}

// -127 -104 -83 -65 -49 -35 -22 -10 and 1 13 25 38 53 69 89 113, lowest byte first.
static __device__ int iq4_nl_level(int code) {
    return (signed char)((code < 8 ? 0xF6EADDCFBFAD9881ull : 0x7159453526190D01ull) >> (code % 8 * 8));
}

static __device__ float iq4_xs(const unsigned char *block, unsigned int at) {
    unsigned int group = at / 32;
    int factor = field(block[4 + group / 2], group % 2 * 4, 4) + 16 * field(load_16(block + 2), group * 2, 2) - 32;
    return f16_at(block) * (float)factor * (float)iq4_nl_level(nibble(block + 8 + 16 * group, at % 32));
}

static __device__ float mxfp4(const unsigned char *block, unsigned int lane) {
    unsigned int scale = block[0];
    int code = nibble(block + 1, lane);
    return from_bits(scale < 2 ? 0x200000u << scale : (scale - 1) << 23) *
           (float)(code & 8 ? -doubled_e2m1(code) : doubled_e2m1(code));
}

static __device__ int two_bits(const unsigned char *codes, unsigned int at) {
    return field(codes[at / 128 * 32 + at % 32], at / 32 % 4 * 2, 2);
}

static __device__ float q2_k(const unsigned char *block, unsigned int at) {
    unsigned int factors = block[at / 16];
    return f16_at(block + 80) * (float)(factors & 15) * (float)two_bits(block + 16, at) -
           f16_at(block + 82) * (float)(factors >> 4);
}

static __device__ float q3_k(const unsigned char *block, unsigned int at) {
    unsigned int run = at / 16;
    int factor = field(block[96 + run % 8], run / 8 * 4, 4) + 16 * field(block[104 + run % 4], run / 4 * 2, 2) - 32;
    int code = two_bits(block + 32, at) + 4 * field(block[at % 32], at / 32, 1) - 4;
    return f16_at(block + 108) * (float)factor * (float)code;
}

// A 6-bit factor of Q4_K or Q5_K. `which` is 0 for a group's scale and 4 for its minimum.
static __device__ float group_factor(const unsigned char *block, unsigned int group, unsigned int which) {
    if (group < 4) return (float)field(block[4 + which + group], 0, 6);
    return (float)(field(block[8 + group], which, 4) + 16 * field(block[which + group], 6, 2));
}

static __device__ float q4_k_or_q5_k(const unsigned char *block, unsigned int at, int has_fifth_bit) {
    unsigned int group = at / 32, lane = at % 32;
    int code = field(block[(has_fifth_bit ? 48 : 16) + group / 2 * 32 + lane], group % 2 * 4, 4);
    if (has_fifth_bit) code += 16 * field(block[16 + lane], group, 1);
    return f16_at(block) * group_factor(block, group, 0) * (float)code -
           f16_at(block + 2) * group_factor(block, group, 4);
}

static __device__ float q6_k(const unsigned char *block, unsigned int at) {
    int code = field(block[at / 128 * 64 + at % 64], at / 64 % 2 * 4, 4) + 16 * two_bits(block + 128, at) - 32;
    return f16_at(block + 208) * (float)(signed char)block[192 + at / 16] * (float)code;
}

static __device__ float quantised(unsigned int codec, const unsigned char *row, unsigned int column) {
    unsigned int block = column / 32, lane = column % 32, k_block = column / 256, at = column % 256;
    switch (codec) {
    case CODEC_Q8_0: row += block * 34; return f16_at(row) * (float)(signed char)row[2 + lane];
    case CODEC_Q4_0: row += block * 18; return f16_at(row) * (float)(nibble(row + 2, lane) - 8);
    case CODEC_Q4_1: row += block * 20; return f16_at(row) * (float)nibble(row + 4, lane) + f16_at(row + 2);
    case CODEC_Q5_0: row += block * 22; return f16_at(row) * (float)(five_bits(row + 2, lane) - 16);
    case CODEC_Q5_1: row += block * 24; return f16_at(row) * (float)five_bits(row + 4, lane) + f16_at(row + 2);
    case CODEC_IQ4_NL: row += block * 18; return f16_at(row) * (float)iq4_nl_level(nibble(row + 2, lane));
    case CODEC_MXFP4: return mxfp4(row + block * 17, lane);
    case CODEC_Q2_K: return q2_k(row + k_block * 84, at);
    case CODEC_Q3_K: return q3_k(row + k_block * 110, at);
    case CODEC_Q4_K: return q4_k_or_q5_k(row + k_block * 144, at, 0);
    case CODEC_Q5_K: return q4_k_or_q5_k(row + k_block * 176, at, 1);
    case CODEC_Q6_K: return q6_k(row + k_block * 210, at);
    case CODEC_IQ4_XS: return iq4_xs(row + k_block * 136, at);
    // A codec that is not known here must not pass for another.
    default: return from_bits(QUIET_NAN);
    }
}

static __device__ unsigned int stored_value(unsigned int codec, const unsigned char *row, unsigned int column,
                                            unsigned int width, const unsigned short *values, float scale) {
    switch (codec) {
    case CODEC_RAW: return row[column];
    case CODEC_BF16: return load_16(row + 2 * column) << 16;
    case CODEC_FP8: return (unsigned int)values[row[column]] << 16;
    case CODEC_FP8_BLOCKS: return (unsigned int)values[row[width + column / 32] * 256 + row[column]] << 16;
    case CODEC_FP8_ROW_BF16: return fp8_row(row[column], load_16(row + width) << 16);
    case CODEC_FP8_ROW_F32: return fp8_row(row[column], load_16(row + width) | load_16(row + width + 2) << 16);
    case CODEC_NVFP4: return result_bits(e2m1_at(row, column) * (e4m3(row[width / 2 + column / 16]) * scale));
    case CODEC_FP4_BLOCKS: return result_bits(e2m1_at(row, column) * e8m0(row[width / 2 + column / 32]));
    case CODEC_MXFP8: row += column / 32 * 33; return (unsigned int)values[row[0] * 256 + row[1 + column % 32]] << 16;
    case CODEC_F32: return load_16(row + 4 * column) | load_16(row + 4 * column + 2) << 16;
    case CODEC_F16: return widen_f16(load_16(row + 2 * column));
    default: return result_bits(quantised(codec, row, column));
    }
}

// The f32 bits of one of a stored row's `width` values; under CODEC_RAW, the byte itself.
// `values` and `scale` are the codec's `value_table` and `kernel_scale`.
static __device__ unsigned int value(unsigned int codec, const unsigned char *row, unsigned int column,
                                     unsigned int width, const unsigned short *values, float scale) {
    unsigned int bits = stored_value(codec & ~SCALED, row, column, width, values, scale);
    return codec & SCALED ? result_bits(from_bits(bits) * scale) : bits;
}

// Writes what `value` gave as a byte, as BF16 (nearest-even) or as f32.
static __device__ void store(unsigned int codec, unsigned int bits, unsigned char *out, unsigned int column,
                             unsigned int value_bytes) {
    if (value_bytes == 1) {
        out[column] = (unsigned char)bits;
    } else if (value_bytes == 2) {
        // Stored BF16 is passed on untouched, even a signalling NaN.
        if (codec != CODEC_BF16) bits = is_nan(bits) ? bits | QUIET_NAN : bits + 0x7FFF + (bits >> 16 & 1);
        ((unsigned short *)out)[column] = (unsigned short)(bits >> 16);
    } else {
        ((unsigned int *)out)[column] = bits;
    }
}

// The staged row that this block decodes.
static __device__ unsigned int source_of_block(const ExpandArguments *a) {
    // The flag is down only if the stream has not waited for it. It may rise during this launch, so each thread
    // looks before it reads anything that the flag guards, and reports what it saw.
    unsigned int word = a->flag ? *a->flag : RAISED;
    if (!(word & RAISED)) {
        // The other bits are the number of the step.
        if (word) a->tally->flag_down = 1;
        else a->tally->unannounced = 1;
        return FAILED_ROW;
    }
    unsigned int source = a->index[blockIdx.x];
    if (!a->tally) return source;
    unsigned int lines = a->tally->lines;
    if (blockIdx.x + threadIdx.x == 0) {
        if (lines == NO_STEP) a->tally->unannounced = 1;
        else if (lines != FAILED_STEP && lines > gridDim.x / a->heads) a->tally->overflowed = 1;
    }
    if (lines == NO_STEP || lines == FAILED_STEP) return FAILED_ROW;
    return blockIdx.x / a->heads >= lines ? BLANK_ROW : source;
}

#ifdef __cplusplus
extern "C"
#endif
__global__ void expand_rows(ExpandArguments a) {
    unsigned int source = source_of_block(&a);
    const unsigned char *row = a.staged + (unsigned long long)source * a.row_bytes;
    unsigned char *out = a.out + (blockIdx.x / a.heads) * a.stride +
                         (unsigned long long)(blockIdx.x % a.heads) * a.width * a.value_bytes;

    for (unsigned int column = threadIdx.x; column < a.width; column += blockDim.x) {
        unsigned int bits = source == BLANK_ROW ? 0
                            : source == FAILED_ROW ? 0xFFFFFFFFu
                            : value(a.codec, row, column, a.width, a.values, a.scale);
        store(a.codec, bits, out, column, a.value_bytes);
    }
}
