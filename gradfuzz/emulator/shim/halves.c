/* Conversions to and from float16 with the processor's own instructions, which NumPy does not use.
 * Each returns how many elements it did, from the start. The caller does the rest.
 */
#include <stddef.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <cpuid.h>
#include <immintrin.h>

#define LANES 8

static int has_f16c(void) {
    /* Asked once, since a virtual machine traps the question. */
    static int answer = -1;
    if (answer < 0) {
        unsigned a, b, c, d;
        answer = __builtin_cpu_supports("avx") && __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
    }
    return answer;
}

__attribute__((target("avx,f16c"))) static void widen(const __m128i *in, float *out, size_t count) {
    for (size_t i = 0; i < count; i++)
        _mm256_storeu_ps(out + i * LANES, _mm256_cvtph_ps(_mm_loadu_si128(in + i)));
}

__attribute__((target("avx,f16c"))) static void narrow(const float *in, __m128i *out, size_t count) {
    for (size_t i = 0; i < count; i++) {
        __m256 wide = _mm256_loadu_ps(in + i * LANES);
        _mm_storeu_si128(out + i, _mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT));
    }
}

size_t gradfuzz_widen_halves(const void *in, void *out, size_t count) {
    if (!has_f16c()) return 0;
    widen(in, out, count / LANES);
    return count / LANES * LANES;
}

size_t gradfuzz_narrow_to_halves(const void *in, void *out, size_t count) {
    if (!has_f16c()) return 0;
    narrow(in, out, count / LANES);
    return count / LANES * LANES;
}

#else

/* Elsewhere all is left to NumPy. */
size_t gradfuzz_widen_halves(const void *in, void *out, size_t count) { return 0; }
size_t gradfuzz_narrow_to_halves(const void *in, void *out, size_t count) { return 0; }

#endif
