// Tells whether this CPU has every instruction set that this build may use.
#include "internal.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#if defined(__x86_64__)
__attribute__((target("arch=x86-64")))  // this function runs on any CPU
#endif
Features mm_features(void) {
    Features features = {
        .is_supported = true,
        .has_int8 = HAS_INT8,
        .has_bfloat16 = HAS_BFLOAT16,
        .has_float16 = HAS_FLOAT16,
        .weight_offset = WEIGHT_OFFSET,
        .panel = PANEL,
    };
#if defined(__AVX2__)
    // Every CPU that has these two has F16C too.
    features.is_supported &= __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#endif
#if defined(__AVXVNNI__)
    features.is_supported &= __builtin_cpu_supports("avxvnni") != 0;
#endif
#if defined(__AVX512F__)
    features.is_supported &= __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                             __builtin_cpu_supports("avx512vl");
#endif
#if defined(__AVX512VNNI__)
    features.is_supported &= __builtin_cpu_supports("avx512vnni") != 0;
#endif
#if defined(__AVX512BF16__)
    features.is_supported &= __builtin_cpu_supports("avx512bf16") != 0;
#endif
#if defined(__ARM_FEATURE_DOTPROD) && defined(__linux__)
    unsigned long needed = HWCAP_ASIMDDP | HWCAP_ASIMDHP | HWCAP_FPHP;
    features.is_supported &= (getauxval(AT_HWCAP) & needed) == needed;
#endif
    return features;
}
