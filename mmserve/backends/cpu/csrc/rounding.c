// Rounds rows to the type that a product multiplies, and lays them out for it.
//
// An int8 row has one scale. With ADDS_PAIRS, two more limits keep 16-bit sums exact for any values:
// - The magnitudes of a pair of inputs add up to at most 128, so their products with two bytes cannot
// saturate.
// - A sum takes a span's even pairs, or its odd ones. It is at most the product of the two factors' lengths
// as
//   vectors, which rounding adds 2 to at most: (MAX_PANEL_NORM + 2) * (MAX_INPUT_NORM + 2) < 2^15.
// Rotated weights are within theirs nearly by themselves. The inputs win back what theirs cost by a step of
// their own for each span: a whole multiple of the row's, by which the instruction that widens a sum
// multiplies it.
#include "vectors.h"

#define INT8_LIMIT 127
#define MAX_INPUT_NORM 156
#define MAX_FACTOR 256
#define FLOAT16_LIMIT 16  // leaves room for a run of products to be summed in float16

// Magnitudes are compared by their bits, among which a NaN is the largest. So it reaches the scale.
INLINE float larger(float a, float b) { return to_bits(a) > to_bits(b) ? a : b; }

static float largest_magnitude(int width, const float *x) {
    uint32_t largest = 0;
    for (int i = 0; i < width; i++) {
        uint32_t magnitude = to_bits(fabsf(x[i]));
        largest = magnitude > largest ? magnitude : largest;
    }
    return from_bits(largest);
}

// So small a step would be 0 in any sum, and has no finite inverse.
INLINE float invert(float step) { return step > 0x1p-100f ? 1 / step : 0; }

#if ADDS_PAIRS
// The smallest step at which a span is within a length, and its pairs within a sum of magnitudes.
INLINE float find_step(const float *x, float max_norm, float max_pair) {
    __m256 squares = _mm256_setzero_ps();
    __m256 pairs = _mm256_setzero_ps();
    for (int i = 0; i < SPAN; i += 8) {
        __m256 magnitudes = _mm256_andnot_ps(_mm256_set1_ps(-0.0f), _mm256_loadu_ps(x + i));
        squares += magnitudes * magnitudes;
        pairs = _mm256_max_ps(pairs, magnitudes + _mm256_permute_ps(magnitudes, 0xb1));
    }
    __m128 sums = _mm256_castps256_ps128(squares) + _mm256_extractf128_ps(squares, 1);
    __m128 norms = _mm_sqrt_ps(sums + _mm_permute_ps(sums, 0xb1));
    __m128 widest = _mm_max_ps(_mm256_castps256_ps128(pairs), _mm256_extractf128_ps(pairs, 1));
    __m128 steps =
        _mm_max_ps(widest * (1 / max_pair), norms * (1 / max_norm));  // a NaN comes from the second
    return larger(steps[0], steps[2]);
}

// Returns the sums of the even and of the odd pairs, times -offset, as two int16.
INLINE uint32_t round_span(const float *x, float steps_per_unit, int offset, int8_t *out) {
    __m256i ints[4];
    for (int i = 0; i < 4; i++) ints[i] = _mm256_cvtps_epi32(_mm256_loadu_ps(x + 8 * i) * steps_per_unit);
    __m256i bytes =
        _mm256_packs_epi16(_mm256_packs_epi32(ints[0], ints[1]), _mm256_packs_epi32(ints[2], ints[3]));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256((void *)out, bytes);
    __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(offset), bytes);
    __m128i sums = _mm_add_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
    sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0x4e));
    sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0xb1));
    return _mm_cvtsi128_si32(_mm_sub_epi16(_mm_setzero_si128(), sums));
}

static float fill_spans(int width, const float *x, int offset, Span *spans, int row) {
    int count = width / SPAN;
    float steps[count];
    for (int span = 0; span < count; span++)
        steps[span] = find_step(x + span * SPAN, MAX_INPUT_NORM, INT8_LIMIT);
    int max_factor = min_int(MAX_FACTOR, (1 << 15) / count);  // so that the row's sums fit 32 bits
    float unit = largest_magnitude(count, steps) / max_factor;
    float per_unit = invert(unit);
    for (int span = 0; span < count; span++) {
        float wanted = steps[span] * per_unit;
        int factor = wanted < max_factor ? (int)wanted + 1 : max_factor;
        spans[span].factors[row] = factor * 0x10001u;
        spans[span].starts[row] =
            round_span(x + span * SPAN, per_unit / factor, offset, spans[span].bytes[row]);
    }
    return unit;
}
#else
static float fill_spans(int width, const float *x, int offset, Span *spans, int row) {
    float step = largest_magnitude(width, x) / INT8_LIMIT;
    float per_step = invert(step);
    _Alignas(64) int8_t bytes[width];
    int32_t sum = 0;
    for (int i = 0; i < width; i++) sum += bytes[i] = to_bits(x[i] * per_step + ROUNDER);
    for (int span = 0; span < width / SPAN; span++) memcpy(spans[span].bytes[row], bytes + span * SPAN, SPAN);
    spans->starts[row] = -offset * sum;
    return step;
}
#endif

static float round_weights(int width, const float *x, int offset, uint8_t *out) {
    float step = largest_magnitude(width, x) / INT8_LIMIT;
#if ADDS_PAIRS
    for (int i = 0; i < width; i += SPAN)
        step = larger(step, find_step(x + i, MAX_PANEL_NORM, 2 * INT8_LIMIT));
#endif
    float per_step = invert(step);
#pragma omp simd
    for (int i = 0; i < width; i++) out[i] = to_bits(x[i] * per_step + ROUNDER) + offset;
    return step;
}

static float round_halves(int width, const float *x, uint16_t *out) {
    float scale = HAS_FLOAT16 ? largest_magnitude(width, x) / FLOAT16_LIMIT : 1;
    float inverse = invert(scale);
    for (int i = 0; i < width; i++) out[i] = to_half(x[i] * inverse);
    return scale;
}

int64_t group_bytes(Product product, int width) {
    if (product == INT8_BY_INT8) return round_up(width / SPAN * sizeof(Span), CACHE_LINE);
    return divide_up(width / inputs_per_word(product), PANEL) * sizeof(Tile);
}

static void fill_tiles(int depth, const void *words, Tile *tile, int row) {
    const char *source = words;
    for (; depth >= PANEL; depth -= PANEL, source += 4 * PANEL, tile++)
        memcpy(tile->at[row], source, 4 * PANEL);
    if (depth) memcpy(tile->at[row], source, 4 * depth);
}

float pack_inputs(Product product, int width, const float *x, int offset, void *group, int row) {
    if (product == INT8_BY_INT8) return fill_spans(width, x, offset, group, row);
    if (inputs_per_word(product) == 1) {
        fill_tiles(width, x, group, row);
        return 1;
    }
    _Alignas(64) uint16_t halves[width];
    float scale = round_halves(width, x, halves);
    fill_tiles(width / 2, halves, group, row);
    return scale;
}

float pack_weights(Product product, int width, const float *x, uint32_t (*panel)[PANEL], int output) {
    _Alignas(64) uint16_t rounded[width];
    const char *words = inputs_per_word(product) == 1 ? (const char *)x : (const char *)rounded;
    float scale = 1;
    if (inputs_per_word(product) == 2) scale = round_halves(width, x, rounded);
    if (product == INT8_BY_INT8) scale = round_weights(width, x, WEIGHT_OFFSET, (uint8_t *)rounded);
    for (int k = 0; k < width / inputs_per_word(product); k++) memcpy(&panel[k][output], words + 4 * k, 4);
    return scale;
}

typedef struct {
    int width;
    const float *x;
    int8_t *out;
    float *scales;
} QuantizeCall;

static void quantize_row(const void *context, int row) {
    const QuantizeCall *call = context;
    int64_t start = (int64_t)row * call->width;
    _Alignas(64) float rotated[call->width];
    rotate_row(call->width, call->x + start, rotated);
    call->scales[row] = round_weights(call->width, rotated, 0, (uint8_t *)call->out + start);
}

void mm_quantize(int rows, int width, const float *x, int8_t *out, float *scales) {
    QuantizeCall call = {.width = width, .x = x, .out = out, .scales = scales};
    run_tasks((int64_t)rows * width * ELEMENTWISE_COST, rows, quantize_row, &call);
}
