// The inner loop of products in floating point, in linear layers and in attention: a few rows times a few
// panels of weights.
#include "vectors.h"

// One word of each of a panel's outputs.
typedef struct {
    Words low, high;
} Weights;

INLINE Floats widen_float16(const uint16_t *halves) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)halves));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)halves));
#elif defined(__aarch64__)
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves)));
#else
    Floats floats;
    for (int lane = 0; lane < LANES; lane++) floats[lane] = from_float16(halves[lane]);
    return floats;
#endif
}

// It is left WEIGHT_OFFSET too large.
INLINE Words widen_byte(Words words, int byte) {
    Ints ints = WEIGHT_OFFSET ? (Ints)(words >> 8 * byte & 0xff) : (Ints)(words << (24 - 8 * byte)) >> 24;
    return (Words) __builtin_convertvector(ints, Floats);
}

// The weights for word `k` of the next four.
INLINE Weights load_weights(Product product, const Words *panel, int k) {
    switch (product) {
        case BFLOAT16_BY_FLOAT32:
            return (Weights){panel[k] << 16, panel[k] & 0xffff0000};
        case FLOAT16_BY_FLOAT32:
            return (Weights){(Words)widen_float16((const uint16_t *)(panel + k)),
                             (Words)widen_float16((const uint16_t *)(panel + k) + LANES)};
        case INT8_BY_FLOAT32:
            return (Weights){widen_byte(panel[0], k), widen_byte(panel[1], k)};
        default:
            return (Weights){panel[2 * k], panel[2 * k + 1]};
    }
}

// Word `k` of the next four of a row, in every lane.
INLINE Words load_input(Product product, const float *row, int k, bool is_unrolled) {
#if defined(__aarch64__)
    Floats x;
    if (product == FLOAT16_BY_FLOAT16) {
        __asm__("ld1r {%0.4s}, %1" : "=w"(x) : "Q"(row[k]));  // GCC would spend a vector unit on a `dup`
        return (Words)x;
    }
    // NEON multiplies by one lane of a register, so a single load brings all four.
    if (is_unrolled) {
        x = *(const Floats *)row;
        __asm__("" : "+w"(x));  // or the compiler loads them one by one
        return (Words)vdupq_n_f32(x[k]);
    }
#endif
    (void)product, (void)is_unrolled;
    return broadcast(row + k);
}

INLINE Floats add_products(Product product, Floats sums, Words inputs, Words weights) {
#if HAS_BFLOAT16
    if (product == BFLOAT16_BY_BFLOAT16) return _mm512_dpbf16_ps(sums, (__m512bh)inputs, (__m512bh)weights);
#elif HAS_FLOAT16
    // Each lane holds two sums in float16. The intrinsic needs casts, each of which GCC makes a move.
    if (product == FLOAT16_BY_FLOAT16) {
        __asm__("fmla %0.8h, %1.8h, %2.8h" : "+w"(sums) : "w"(inputs), "w"(weights));
        return sums;
    }
#endif
    (void)product;
#if defined(__FMA__)
    // GCC would choose forms that overwrite a factor, and then move sums between registers and to the stack.
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
    return sums;
#else
    return sums + (Floats)inputs * (Floats)weights;
#endif
}

INLINE void add_word(Product product, int rows, const float *inputs, int k, bool is_unrolled,
                     const Panels *panels, Floats (*sums)[2]) {
    const char *ahead = panels->ahead + k * panels->ahead_step;
    UNROLL
    for (int panel = 0; panel < panels->count; panel++) {
        int64_t offset = panel * panels->stride_bytes;
        Weights weights = load_weights(product, (const Words *)((const char *)panels->first + offset), k);
        if (!is_unrolled || k * word_bytes(product) % CACHE_LINE == 0) __builtin_prefetch(ahead + offset);
        if (word_bytes(product) > CACHE_LINE) __builtin_prefetch(ahead + offset + CACHE_LINE);
        UNROLL
        for (int row = 0; row < rows; row++) {
            Floats *sum = sums[panel * rows + row];
            Words x = load_input(product, inputs + row * PANEL, k, is_unrolled);
            sum[0] = add_products(product, sum[0], x, weights.low);
            sum[1] = add_products(product, sum[1], x, weights.high);
        }
    }
}

INLINE void advance(Product product, Panels *panels, int words) {
    panels->first = (const char *)panels->first + words * word_bytes(product);
    panels->ahead += words * panels->ahead_step;
}

// `product`, `rows` and `panels.count` are constants wherever this is inlined, so the sums stay in registers.
INLINE void multiply(Product product, int rows, int depth, const Tile *inputs, Panels panels, Tile *out) {
    Floats sums[TILE_ROWS][2] = {0};
    // Only the loops that do most of the work are unrolled, since all of them would take long to compile.
    bool is_hot = product == INT8_BY_FLOAT32 || (panels.count == 1 && rows % 2 == 0 && rows >= 4);
    for (; depth > 0; depth -= PANEL, inputs++) {
        int count = min_int(PANEL, depth);
        int unrolled = is_hot ? count & ~3 : 0;
#pragma GCC unroll 1
        for (int k = 0; k < unrolled; k += 4) {
            UNROLL
            for (int i = 0; i < 4; i++) add_word(product, rows, &inputs->at[0][k], i, true, &panels, sums);
            advance(product, &panels, 4);
        }
        if (product == INT8_BY_FLOAT32) continue;  // its depth is a whole number of spans
#pragma GCC unroll 1
        for (int k = unrolled; k < count; k++) {
            add_word(product, rows, &inputs->at[0][k], 0, false, &panels, sums);
            advance(product, &panels, 1);
        }
    }
    UNROLL
    for (int at = 0; at < panels.count * rows; at++) {
        Floats *target = (Floats *)out->at[at];
        UNROLL
        for (int half = 0; half < 2; half++) {
#if HAS_FLOAT16
            if (product == FLOAT16_BY_FLOAT16) {
                float16x8_t pairs = (float16x8_t)sums[at][half];
                target[half] += vpaddq_f32(vcvt_f32_f16(vget_low_f16(pairs)), vcvt_high_f32_f16(pairs));
                continue;
            }
#endif
            target[half] = sums[at][half];
        }
    }
}

#define PANELS_CASE(number)                                                                   \
    case number:                                                                              \
        panels.count = number;                                                                \
        if (number * rows <= TILE_ROWS) multiply(product, rows, depth, inputs, panels, sums); \
        break;

INLINE void multiply_panels(Product product, int rows, int depth, const Tile *inputs, Panels panels,
                            Tile *sums) {
    switch (panels.count) {
        PANELS_CASE(1)
        PANELS_CASE(2)
        PANELS_CASE(3)
        PANELS_CASE(4)
        PANELS_CASE(5)
        PANELS_CASE(6)
        PANELS_CASE(7)
        PANELS_CASE(8)
    }
}

#define MULTIPLY(rows) multiply_panels(product, rows, depth, inputs, *panels, sums)
#define DEFINE_PRODUCT(function, constant)                                                  \
    static __attribute__((noinline)) void function(int rows, int depth, const Tile *inputs, \
                                                   const Panels *panels, Tile *sums) {      \
        const Product product = constant;                                                   \
        WITH_CONSTANT_ROWS(rows, MULTIPLY)                                                  \
    }

DEFINE_PRODUCT(float32_by_float32, FLOAT32_BY_FLOAT32)
DEFINE_PRODUCT(bfloat16_by_float32, BFLOAT16_BY_FLOAT32)
DEFINE_PRODUCT(float16_by_float32, FLOAT16_BY_FLOAT32)
#if HAS_INT8
DEFINE_PRODUCT(int8_by_float32, INT8_BY_FLOAT32)
#endif
#if HAS_BFLOAT16
DEFINE_PRODUCT(bfloat16_by_bfloat16, BFLOAT16_BY_BFLOAT16)
#elif HAS_FLOAT16
DEFINE_PRODUCT(add_float16_run, FLOAT16_BY_FLOAT16)

// Sums move to float32 after this many words, before they have lost more than rounding to bfloat16 would.
#define FLOAT16_RUN 32

static void float16_by_float16(int rows, int depth, const Tile *inputs, Panels panels, Tile *sums) {
    memset(sums, 0, sizeof *sums);
    for (; depth > 0; depth -= FLOAT16_RUN, inputs += FLOAT16_RUN / PANEL) {
        add_float16_run(rows, min_int(depth, FLOAT16_RUN), inputs, &panels, sums);
        advance(FLOAT16_BY_FLOAT16, &panels, FLOAT16_RUN);
    }
}
#endif

void multiply_tile(Product product, int rows, int depth, const void *inputs, const Panels *panels,
                   Tile *sums) {
    switch (product) {
        case FLOAT32_BY_FLOAT32:
            return float32_by_float32(rows, depth, inputs, panels, sums);
        case BFLOAT16_BY_FLOAT32:
            return bfloat16_by_float32(rows, depth, inputs, panels, sums);
        case FLOAT16_BY_FLOAT32:
            return float16_by_float32(rows, depth, inputs, panels, sums);
#if HAS_INT8
        case INT8_BY_FLOAT32:
            return int8_by_float32(rows, depth, inputs, panels, sums);
        case INT8_BY_INT8:
            return multiply_bytes(rows, depth, inputs, panels, sums);
#endif
#if HAS_BFLOAT16
        case BFLOAT16_BY_BFLOAT16:
            return bfloat16_by_bfloat16(rows, depth, inputs, panels, sums);
#elif HAS_FLOAT16
        case FLOAT16_BY_FLOAT16:
            return float16_by_float16(rows, depth, inputs, *panels, sums);
#endif
        default:
            __builtin_trap();
    }
}
