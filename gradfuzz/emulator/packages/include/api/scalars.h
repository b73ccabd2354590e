// Arithmetic on single numbers.
#pragma once

#include "types.h"

// The compiler for the card has these built in.
template <class A, class B> constexpr std::common_type_t<A, B> min(A a, B b) { return b < a ? b : a; }
template <class A, class B> constexpr std::common_type_t<A, B> max(A a, B b) { return a < b ? b : a; }
template <class T> T sqrt(T value) { return T(__builtin_sqrt(value)); }

inline uint64_t sbitset0(uint64_t bits, int64_t index) { return bits & ~(uint64_t(1) << (index & 63)); }
inline uint64_t sbitset1(uint64_t bits, int64_t index) { return bits | uint64_t(1) << (index & 63); }

namespace gradfuzz::api {

// These are 32 bits wide in CANN too, and Ceil is a division.
constexpr uint32_t DivCeil(uint32_t a, uint32_t b) { return (a + b - 1) / b; }
constexpr uint32_t AlignUp(uint32_t a, uint32_t b) { return DivCeil(a, b) * b; }
constexpr uint32_t Ceil(uint32_t a, uint32_t b) { return b ? DivCeil(a, b) : 0; }
constexpr int32_t CeilDivision(int32_t a, int32_t b) { return b ? (a + b - 1) / b : 0; }

// The place of the lowest bit that equals `bit`, or -1.
template <int bit> int64_t ScalarGetSFFValue(uint64_t bits) { return __builtin_ffsll(bit ? bits : ~bits) - 1; }

template <int bit> int64_t ScalarGetCountOfValue(uint64_t bits) { return __builtin_popcountll(bit ? bits : ~bits); }

inline int64_t ScalarCountLeadingZero(uint64_t bits) { return bits ? __builtin_clzll(bits) : 64; }

struct AscendCUtils {
    static constexpr int32_t GetBitSize(int32_t bytes) { return bytes * 8; }
    static constexpr int32_t GetC0Count(int32_t element_bytes) { return BLOCK_BYTES / element_bytes; }
};

}  // namespace gradfuzz::api
