// Decoding a quantised matrix.

#include "check.h"

void test_matrix(void) {
    // FP4 codes for 0.5, 1, 1.5, 6 and for their negatives, under the scales 2 and 4.
    const uint8_t codes[] = {0x21, 0x73, 0xA9, 0xFB};
    const uint8_t scales[] = {128, 129};
    understage_matrix matrix = {
        .struct_size = sizeof matrix,
        .rows = 2,
        .columns = 4,
        .code_encoding = "e2m1",
        .codes = codes,
        .code_bytes = sizeof codes,
        .block_rows = 1,
        .block_columns = 32,
        .scale_encoding = "e8m0",
        .scales = scales,
        .scale_bytes = sizeof scales,
        .multiplier = 3,
    };
    float out[4];
    OK(understage_decode_matrix(&matrix, 1, 2, UNDERSTAGE_F32, out, sizeof out));
    CHECK(out[0] == -6 && out[3] == -72);
    matrix.divisor = 2;
    OK(understage_decode_matrix(&matrix, 1, 2, UNDERSTAGE_F32, out, sizeof out));
    CHECK(out[0] == -3 && out[1] == -6 && out[2] == -9 && out[3] == -36);
    FAILS(REQUEST, "expected 32", understage_decode_matrix(&matrix, 0, 2, UNDERSTAGE_F32, out, sizeof out));
}
