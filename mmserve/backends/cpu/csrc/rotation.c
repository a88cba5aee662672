// The rotation that comes before rounding to int8.
//
// A few channels of a transformer's activations are far larger than the rest, and would set the scale alone.
// So inputs and weights first get the same orthogonal rotation, which leaves their products as they were and
// spreads each outlier over many channels. It needs no calibration data.
#include "vectors.h"

enum { MAX_ROTATION = 8 * SPAN, SPAN_VECTORS = SPAN / LANES };

// A random sign for each channel: the bits of pi. Without them, a row's mean would pile up in one channel.
static const uint32_t SIGNS[MAX_ROTATION / SPAN] = {0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344,
                                                    0xa4093822, 0x299f31d0, 0x082efa98, 0xec4e6c89};

// One round of the Walsh-Hadamard transform, between channels that lie in the same vector.
INLINE Floats mix_lanes(Floats x, int distance) {
    Floats others = {0}, signs = {0};
    UNROLL
    for (int lane = 0; lane < LANES; lane++) {
        others[lane] = x[lane ^ distance];
        signs[lane] = lane & distance ? -1 : 1;
    }
    return others + x * signs;
}

// All the rounds between a few vectors that lie `stride` apart, in registers.
INLINE void mix_vectors(int count, int stride, Floats *x) {
    Floats mixed[8];
    UNROLL
    for (int i = 0; i < count; i++) mixed[i] = x[i * stride];
    UNROLL
    for (int round = 0; round < __builtin_ctz(count); round++) {
        UNROLL
        for (int i = 0; i < count; i++) {
            if (i >> round & 1) continue;
            Floats other = mixed[i + (1 << round)];
            mixed[i + (1 << round)] = mixed[i] - other;
            mixed[i] += other;
        }
    }
    UNROLL
    for (int i = 0; i < count; i++) x[i * stride] = mixed[i];
}

INLINE void mix_spans(int count, int width, Floats *x) {
    for (int first = 0; first < width / LANES; first += count * SPAN_VECTORS)
        for (int i = first; i < first + SPAN_VECTORS; i++) mix_vectors(count, SPAN_VECTORS, x + i);
}

// A Walsh-Hadamard transform of each group of channels: first within each span, and then between them.
void rotate_row(int width, const float *x, float *out) {
    int group = min_int(width & -width, MAX_ROTATION);
    float scale = 1 / sqrtf(group);
    for (int start = 0; start < width; start += SPAN) {
        UNROLL
        for (int i = 0; i < SPAN; i += LANES) {
            Words shifts = {0};
            for (int lane = 0; lane < LANES; lane++) shifts[lane] = i + lane;
            Words signs = broadcast(&SIGNS[start % MAX_ROTATION / SPAN]) << shifts & 0x80000000u;
            Floats mixed = *(const Floats *)(x + start + i) * (Floats)(signs | to_bits(scale));
            UNROLL
            for (int round = 0; round < __builtin_ctz(LANES); round++) mixed = mix_lanes(mixed, 1 << round);
            *(Floats *)(out + start + i) = mixed;
        }
        mix_vectors(SPAN_VECTORS, 1, (Floats *)(out + start));
    }
    if (group == 2 * SPAN) mix_spans(2, width, (Floats *)out);
    if (group == 4 * SPAN) mix_spans(4, width, (Floats *)out);
    if (group == 8 * SPAN) mix_spans(8, width, (Floats *)out);
}
