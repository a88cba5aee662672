// What the kernels' files share.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#pragma GCC visibility push(default)
#include "kernels.h"
#pragma GCC visibility pop

// A tile's sums take 2 * TILE_ROWS vector registers, which leaves a few for weights and inputs.
#if defined(__AVX512F__)
enum { LANES = 16, TILE_ROWS = 12 };
#elif defined(__AVX2__)
enum { LANES = 8, TILE_ROWS = 6 };
#elif defined(__aarch64__)
enum { LANES = 4, TILE_ROWS = 8 };
#else
enum { LANES = 4, TILE_ROWS = 6 };
#endif
enum { PANEL = 2 * LANES, CACHE_LINE = 64 };

// The products that this build has, besides those in float32.
#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
#define HAS_INT8 1
#else
#define HAS_INT8 0
#endif
#if defined(__AVX512BF16__)
#define HAS_BFLOAT16 1
#else
#define HAS_BFLOAT16 0
#endif
#if defined(__ARM_FEATURE_FP16_VECTOR_ARITHMETIC)
#define HAS_FLOAT16 1
#else
#define HAS_FLOAT16 0
#endif

// Without VNNI, x86 multiplies bytes in pairs, and adds each pair in 16 bits.
#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
#define ADDS_PAIRS 1
#else
#define ADDS_PAIRS 0
#endif

// x86 multiplies unsigned bytes by signed ones, so its int8 weights are stored this much too large.
#if defined(__x86_64__)
enum { WEIGHT_OFFSET = 128 };
#else
enum { WEIGHT_OFFSET = 0 };
#endif

#define INLINE static inline __attribute__((always_inline))
#define LOG2_E 1.44269504f

INLINE int min_int(int a, int b) { return a < b ? a : b; }
INLINE int max_int(int a, int b) { return a > b ? a : b; }
INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }
INLINE int round_up(int a, int b) { return divide_up(a, b) * b; }

INLINE uint32_t to_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE float from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

INLINE float from_bfloat16(uint16_t bits) { return from_bits((uint32_t)bits << 16); }

// Rounds to the nearest, and ties to even.
INLINE uint16_t to_bfloat16(float x) {
    uint32_t bits = to_bits(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// In the 16-bit type that this build multiplies.
INLINE uint16_t to_half(float x) {
#if HAS_FLOAT16
    union {
        __fp16 half;
        uint16_t bits;
    } value = {.half = x};
    return value.bits;
#else
    return to_bfloat16(x);
#endif
}

// The product moves the exponent from float16's bias to float32's, and normalises subnormals.
INLINE float from_float16(uint16_t bits) {
    return from_bits((bits & 0x8000u) << 16 | (bits & 0x7fffu) << 13) * 0x1p112f;
}

// Adding this leaves the nearest integer in the low bits of a float.
#define ROUNDER 0x1.8p23f

// 2 to the power of x, for x up to 127, within 2e-7 of the result. Unlike libm's, compilers vectorise it.
INLINE float power_of_2(float x) {
    float rounded = x + ROUNDER;
    float f = x - (rounded - ROUNDER);
    // A minimax fit on [-0.5, 0.5].
    float p = 1.326470879e-03f;
    p = p * f + 9.671511471e-03f;
    p = p * f + 5.550733776e-02f;
    p = p * f + 2.402224210e-01f;
    p = p * f + 6.931469776e-01f;
    p = p * f + 1;
    return x < -126 ? 0 : p * from_bits((to_bits(rounded) + 127) << 23);
}

#define MAX_EXPONENT 126  // of a power of 2 that stays finite

// x * sigmoid(gate)
INLINE float gated(float x, float gate) {
    float exponent = -LOG2_E * gate;
    return x / (1 + power_of_2(exponent > MAX_EXPONENT ? MAX_EXPONENT : exponent));
}

INLINE float *find_head(Heads heads, int token, int head, int head_dim) {
    return heads.data + token * heads.stride + head * head_dim;
}

// team.c

typedef struct Team Team;
typedef void Body(Team *team, const void *context);
typedef void Task(const void *context, int index);

#define ELEMENTWISE_COST 16  // what work on one value costs, in the multiply-adds of a product

// Runs `body` once, with the other threads ready for its `parallel_for`. `cost` is in multiply-adds.
void run_team(int64_t cost, Body *body, const void *context);
int team_size(const Team *team);
// Returns when tasks 0 to count - 1 have all run.
void parallel_for(Team *team, int count, Task *task, const void *context);
// Both in one, for a kernel that has a single parallel loop.
void run_tasks(int64_t cost, int count, Task *task, const void *context);

// tile.c and bytes.c

// A word is one float32, two 16-bit floats or four int8.
INLINE int inputs_per_word(Product product) {
    return product == INT8_BY_INT8                                            ? 4
           : product == BFLOAT16_BY_BFLOAT16 || product == FLOAT16_BY_FLOAT16 ? 2
                                                                              : 1;
}

// What a panel holds for one word of the inputs.
INLINE int word_bytes(Product product) {
    bool is_widened = product == BFLOAT16_BY_FLOAT32 || product == FLOAT16_BY_FLOAT32;
    return PANEL * (product == INT8_BY_FLOAT32 ? 1 : is_widened ? 2 : 4);
}

// PANEL words of each row.
typedef struct {
    _Alignas(64) float at[TILE_ROWS][PANEL];
} Tile;

enum { SPAN_WORDS = SPAN / 4 };

// In place of a tile, for INT8_BY_INT8: SPAN inputs of each row.
typedef struct {
    _Alignas(16) int8_t bytes[TILE_ROWS][SPAN];
    // What a row's sums start from, to take the offset of the panel's bytes out again. With ADDS_PAIRS it is
    // two int16, for this span's even and odd pairs. Otherwise the first span's is an int32 for the whole
    // row.
    uint32_t starts[TILE_ROWS];
    uint32_t
        factors[TILE_ROWS];  // with ADDS_PAIRS: this span's step in units of the row's, as an int16, twice
} Span;

// Panels of weights that are read side by side.
typedef struct {
    const void *first;
    int count;  // at most MAX_PANELS, at most TILE_ROWS / rows, and 1 for INT8_BY_INT8
    int64_t stride_bytes;
    const char *ahead;  // what to prefetch, with the same stride
    int ahead_step;     // in bytes, for each word of the inputs
} Panels;

// The CPU follows each stream of reads by itself, so a core gets more from memory with several. More than
// this many gain nothing.
#define MAX_PANELS 8
// Far enough ahead to hide the latency of main memory, from which a decode step reads every weight.
#define PREFETCH_BYTES 4096

// A panel of a word for each input, and what lies behind it.
INLINE Panels one_panel(const void *panel) {
    return (Panels){panel, .count = 1, .ahead = (const char *)panel + PREFETCH_BYTES,
                    .ahead_step = 4 * PANEL};
}

// Multiplies `depth` words of each row, which fill consecutive tiles or spans, by panels of weights.
// A row's sums for a panel are at `sums->at[panel * rows + row]`.
void multiply_tile(Product product, int rows, int depth, const void *inputs, const Panels *panels,
                   Tile *sums);
void multiply_bytes(int rows, int depth, const Span *spans, const Panels *panel, Tile *sums);

// rotation.c and rounding.c. For int8, `width` is a multiple of SPAN, and otherwise a whole number of words.

// With ADDS_PAIRS, the longest that a span's even pairs, or its odd ones, may be as a vector before rounding.
#define MAX_PANEL_NORM 205

// `out` may be x.
void rotate_row(int width, const float *x, float *out);
// The bytes that TILE_ROWS rows of inputs take.
int64_t group_bytes(Product product, int width);
// Puts a row into the tiles or spans of its group, and returns its scale. `offset` is that of the panel's
// bytes.
float pack_inputs(Product product, int width, const float *x, int offset, void *group, int row);
// Puts one output's weights into a panel, and returns their scale.
float pack_weights(Product product, int width, const float *x, uint32_t (*panel)[PANEL], int output);

// The kernels behind the interface, for use inside a team.

void linear(Team *team, const Linear *layer, int rows, const float *x, float *out, float *scratch);
void attend(Team *team, const Attention *attention);
int64_t attention_cost(const Attention *attention);
void recur(Team *team, const Recurrence *recurrence, int layer, const DeltaNet *weights, float *projected,
           float *out);
void choose(Team *team, const Choice *choice);
void norm_row(const Norm *norm, float *x, const float *residual, float *out);
void swiglu_row(int width, const float *gate_up, float *out);
void activate(Activation activation, int count, float *x);
