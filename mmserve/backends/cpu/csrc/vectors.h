// Vector types and intrinsics, for the inner loops of products. The compiler vectorises the other kernels.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "internal.h"

#define VECTOR __attribute__((vector_size(4 * LANES), aligned(4), may_alias))
typedef float Floats VECTOR;
typedef int32_t Ints VECTOR;
typedef uint32_t Words VECTOR;

#if defined(__AVX512F__)
#define X86(name) _mm512_##name
typedef __m512i Raw;
#elif defined(__AVX2__)
#define X86(name) _mm256_##name
typedef __m256i Raw;
#endif

// With a check on each access, unrolled loops are slow to compile.
#if defined(__SANITIZE_ADDRESS__)
#define UNROLL
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

// Keeps an unrolled loop's sums in order. The compiler would regroup them, and then run out of registers.
#if defined(__x86_64__)
#define IN_REGISTER(vector) __asm__ volatile("" : "+v"(vector))
#else
#define IN_REGISTER(vector) (void)(vector)
#endif

INLINE Words broadcast(const void *word) {
    uint32_t bits;
    memcpy(&bits, word, sizeof bits);
    return bits + (Words){0};
}

#define ROWS_CASE(count, CALL)               \
    case count:                              \
        if (count <= TILE_ROWS) CALL(count); \
        break;

// Makes a copy of a loop for each number of rows, so that its sums stay in registers.
#define WITH_CONSTANT_ROWS(rows, CALL) \
    switch (rows) {                    \
        ROWS_CASE(1, CALL)             \
        ROWS_CASE(2, CALL)             \
        ROWS_CASE(3, CALL)             \
        ROWS_CASE(4, CALL)             \
        ROWS_CASE(5, CALL)             \
        ROWS_CASE(6, CALL)             \
        ROWS_CASE(7, CALL)             \
        ROWS_CASE(8, CALL)             \
        ROWS_CASE(9, CALL)             \
        ROWS_CASE(10, CALL)            \
        ROWS_CASE(11, CALL)            \
        ROWS_CASE(12, CALL)            \
    }
