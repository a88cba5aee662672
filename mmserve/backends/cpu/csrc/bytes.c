// The inner loop of int8 products: a few rows of spans times one panel of weights.
#include "vectors.h"

#if ADDS_PAIRS
typedef uint16_t Shorts VECTOR;

INLINE void add_word(int rows, const Span *span, int word, const Words *weights, Shorts (*sums)[2]) {
    Words halves[2] = {weights[2 * word], weights[2 * word + 1]};
    UNROLL
    for (int row = 0; row < rows; row++) {
        Words x = broadcast(span->bytes[row] + 4 * word);
        UNROLL
        for (int half = 0; half < 2; half++) {
            Shorts sum = sums[row][half] + (Shorts)X86(maddubs_epi16)((Raw)halves[half], (Raw)x);
            IN_REGISTER(sum);
            sums[row][half] = sum;
        }
    }
}

// A span's products are summed in 16 bits, which spares most of the instructions that would widen them. The
// sums may wrap on the way, but `rounding.c` sees to it that no pair saturates, and that the last sum fits.
INLINE void add_span(int rows, const Span *span, const Words *weights, Ints (*sums)[2]) {
    Shorts partial[TILE_ROWS][2];
    UNROLL
    for (int row = 0; row < rows; row++)
        partial[row][0] = partial[row][1] = (Shorts)broadcast(&span->starts[row]);
    if (rows == TILE_ROWS) {
        UNROLL
        for (int word = 0; word < SPAN_WORDS; word++) add_word(rows, span, word, weights, partial);
    } else {
#pragma GCC unroll 1
        for (int word = 0; word < SPAN_WORDS; word++) add_word(rows, span, word, weights, partial);
    }
    UNROLL
    for (int row = 0; row < rows; row++) {
        Raw factor = (Raw)broadcast(&span->factors[row]);
        sums[row][0] += (Ints)X86(madd_epi16)((Raw)partial[row][0], factor);
        sums[row][1] += (Ints)X86(madd_epi16)((Raw)partial[row][1], factor);
    }
    // No registers are left for these sums. Unless it is told, the compiler spills the others instead.
    __asm__("" : : "r"(sums) : "memory");
}
#elif defined(__ARM_FEATURE_DOTPROD)
// A macro, since the lane must be a constant.
#define ADD_WORD(lane)                                                                           \
    UNROLL                                                                                       \
    for (int at = 0; at < 2 * rows; at++) {                                                      \
        int row = at % rows, half = at / rows;                                                   \
        sums[row][half] =                                                                        \
            vdotq_laneq_s32(sums[row][half], (int8x16_t)weights[2 * lane + half], x[row], lane); \
    }

// One load brings four words of a row, and each product names its lane.
INLINE void add_span(int rows, const Span *span, const Words *weights, Ints (*sums)[2]) {
#pragma GCC unroll 1
    for (int word = 0; word < SPAN_WORDS; word += 4, weights += 8) {
        int8x16_t x[TILE_ROWS];
        UNROLL
        for (int row = 0; row < rows; row++) x[row] = vld1q_s8(span->bytes[row] + 4 * word);
        ADD_WORD(0)
        ADD_WORD(1)
        ADD_WORD(2)
        ADD_WORD(3)
    }
}
#elif HAS_INT8
#if defined(__AVX512VNNI__)
#define DOT_PRODUCT _mm512_dpbusd_epi32
#else
#define DOT_PRODUCT _mm256_dpbusd_avx_epi32
#endif

INLINE void add_span(int rows, const Span *span, const Words *weights, Ints (*sums)[2]) {
#pragma GCC unroll 2
    for (int word = 0; word < SPAN_WORDS; word++, weights += 2) {
        Words halves[2] = {weights[0], weights[1]};
        UNROLL
        for (int row = 0; row < rows; row++) {
            Words x = broadcast(span->bytes[row] + 4 * word);
            UNROLL
            for (int half = 0; half < 2; half++) {
                Ints sum = (Ints)DOT_PRODUCT((Raw)sums[row][half], (Raw)halves[half], (Raw)x);
                IN_REGISTER(sum);
                sums[row][half] = sum;
            }
        }
    }
}
#else
INLINE void add_span(int rows, const Span *span, const Words *weights, Ints (*sums)[2]) {
    (void)rows, (void)span, (void)weights, (void)sums;
    __builtin_trap();
}
#endif

INLINE void multiply(int rows, int depth, const Span *spans, Panels panel, Tile *out) {
    Ints sums[TILE_ROWS][2];
    UNROLL
    for (int row = 0; row < rows; row++)
        sums[row][0] = sums[row][1] = ADDS_PAIRS ? (Ints){0} : (Ints)broadcast(&spans->starts[row]);
    const Words *weights = panel.first;
    for (int word = 0; word < depth; word += SPAN_WORDS, weights += 2 * SPAN_WORDS) {
        for (int at = 0; at < SPAN_WORDS * panel.ahead_step; at += CACHE_LINE)
            __builtin_prefetch(panel.ahead + at);
        panel.ahead += SPAN_WORDS * panel.ahead_step;
        add_span(rows, spans++, weights, sums);
    }
    UNROLL
    for (int row = 0; row < rows; row++) {
        Floats *target = (Floats *)out->at[row];
        target[0] = __builtin_convertvector(sums[row][0], Floats);
        target[1] = __builtin_convertvector(sums[row][1], Floats);
    }
}

void multiply_bytes(int rows, int depth, const Span *spans, const Panels *panel, Tile *sums) {
#define MULTIPLY(rows) multiply(rows, depth, spans, *panel, sums)
    WITH_CONSTANT_ROWS(rows, MULTIPLY)
}
