// Rounds rows to int8, with one scale a row.
//
// A few channels of a transformer's activations are far larger than the rest, and would set the scale alone.
// So inputs and weights first get the same orthogonal rotation, which leaves their products as they were and
// spreads each outlier over many channels. It needs no calibration data.
#include "internal.h"

#define INT8_LIMIT 127
#define MAX_ROTATION 256

// Fixed random signs. Without them, a row's mean would pile up in one channel.
INLINE uint32_t sign_bit(uint32_t channel) {
    uint32_t hash = channel * 0x9e3779b1u;
    return ((hash ^ hash >> 15) * 0x85ebca6bu) & 0x80000000u;
}

// One round of the Walsh-Hadamard transform, between channels that lie in the same vector.
INLINE void mix_lanes(float x[LANES], int distance) {
    float mixed[LANES];
    for (int lane = 0; lane < LANES; lane++)
        mixed[lane] = x[lane ^ distance] + x[lane] * (lane & distance ? -1.0f : 1.0f);
    memcpy(x, mixed, sizeof mixed);
}

// A Walsh-Hadamard transform of each group of channels. `width` is a multiple of ROTATION_UNIT.
void rotate_row(int width, float *x) {
    int group = min_int(width & -width, MAX_ROTATION);
    uint32_t scale = to_bits(1 / sqrtf(group));
    for (int i = 0; i < width; i++) x[i] *= from_bits(scale | sign_bit(i));
    for (int i = 0; i < width; i += LANES) {
#pragma GCC unroll 4
        for (int distance = 1; distance < LANES; distance *= 2) mix_lanes(x + i, distance);
    }
    for (int distance = LANES; distance < group; distance *= 2) {
        for (int i = 0; i < width; i += 2 * distance) {
            for (float *a = x + i; a < x + i + distance; a += LANES) {
#pragma omp simd
                for (int lane = 0; lane < LANES; lane++) {
                    float other = a[lane + distance];
                    a[lane + distance] = a[lane] - other;
                    a[lane] += other;
                }
            }
        }
    }
}

float quantize_row(int width, const float *x, int offset, uint8_t *out) {
    // Magnitudes are compared by their bits, among which a NaN is the largest. So it reaches the scale.
    uint32_t largest = 0;
    for (int i = 0; i < width; i++) {
        uint32_t magnitude = to_bits(fabsf(x[i]));
        largest = magnitude > largest ? magnitude : largest;
    }
    float steps_per_unit = largest ? INT8_LIMIT / from_bits(largest) : 0;
#pragma omp simd
    for (int i = 0; i < width; i++) out[i] = to_bits(x[i] * steps_per_unit + ROUNDER) + offset;
    return from_bits(largest) / INT8_LIMIT;
}

typedef struct {
    int width;
    float *x;
    int8_t *out;
    float *scales;
} QuantizeCall;

static void quantize_weights(const void *context, int row) {
    const QuantizeCall *call = context;
    int64_t start = (int64_t)row * call->width;
    rotate_row(call->width, call->x + start);
    call->scales[row] = quantize_row(call->width, call->x + start, 0, (uint8_t *)call->out + start);
}

void mm_quantize(int rows, int width, float *x, int8_t *out, float *scales) {
    QuantizeCall call = {.width = width, .x = x, .out = out, .scales = scales};
    run_tasks((int64_t)rows * width * ELEMENTWISE_COST, rows, quantize_weights, &call);
}
