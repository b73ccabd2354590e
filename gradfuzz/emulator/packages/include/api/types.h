// The language's keywords and number types, and the API's constants and parameter structs.
#pragma once

#include "../runtime/lanes.h"

#define __aicore__
#define __global__
#define __gm__
#define __ubuf__
#define __inout_pipe__(...)
#define GM_ADDR uint8_t *
#define likely(condition) (condition)
#define unlikely(condition) (condition)
#define ASCEND_IS_AIV constexpr(true)
#define ASCEND_IS_AIC constexpr(false)

// A card's release build leaves assertions out.
#define ASSERT(...)
#define ASCENDC_ASSERT(...)

#ifdef __aarch64__
using half = __fp16;
#else
using half = _Float16;
#endif

struct bfloat16_t {
    uint16_t bits;

    bfloat16_t() = default;

    bfloat16_t(float value) {
        uint32_t wide = __builtin_bit_cast(uint32_t, value);
        uint32_t to_nearest_even = 0x7FFF + (wide >> 16 & 1);
        bits = value != value ? 0x7FFF : (wide + to_nearest_even) >> 16;
    }

    operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};

namespace gradfuzz {

// The type in which a T is computed, before it is rounded to T.
template <class T> using Wide = std::conditional_t<std::is_integral_v<T>, T, float>;

// A parameter of type Same<T> is converted to T, and takes no part in deducing it.
template <class T> using Same = typename std::enable_if<true, T>::type;

// These two pass NaN on.
template <class T> T larger(T a, T b) { return a != a || a > b ? a : b; }
template <class T> T smaller(T a, T b) { return a != a || a < b ? a : b; }

}  // namespace gradfuzz

namespace gradfuzz::api {

constexpr uint8_t ONE_BYTE_BIT_SIZE = 8;
constexpr uint8_t ONE_BLK_SIZE = 32;
constexpr uint16_t ONE_REPEAT_BYTE_SIZE = 256;
constexpr uint8_t MAX_REPEAT_TIMES = 255;
constexpr uint8_t DEFAULT_BLK_NUM = 8;
constexpr uint8_t DEFAULT_BLK_STRIDE = 1;
constexpr uint8_t DEFAULT_REPEAT_STRIDE = 8;
constexpr uint8_t HALF_DEFAULT_REPEAT_STRIDE = 4;
constexpr uint8_t B16_BYTE_SIZE = 2;
constexpr uint8_t B32_BYTE_SIZE = 4;
constexpr uint8_t B64_BYTE_SIZE = 8;
constexpr uint8_t B16_DATA_NUM_PER_BLOCK = 16;
constexpr uint8_t B32_DATA_NUM_PER_BLOCK = 8;
constexpr int32_t B16_DATA_NUM_PER_REPEAT = 128;
constexpr int32_t B32_DATA_NUM_PER_REPEAT = 64;
constexpr uint32_t ONE_REPEAT_HALF_SIZE = 128;
constexpr uint32_t ONE_REPEAT_FLOAT_SIZE = 64;
constexpr uint32_t BRCB_BROADCAST_NUMBER = 8;
constexpr uint32_t TWO = 2;
constexpr float PI = 3.14159265358979;
constexpr uint64_t FULL_MASK = ~uint64_t(0);
constexpr uint64_t MASK_PLACEHOLDER = 0;

template <class A, class B> using IsSameType = std::is_same<A, B>;

// Fields have CANN's widths, so a value that is too large wraps as it does there.
struct UnaryRepeatParams {
    UnaryRepeatParams() = default;
    UnaryRepeatParams(uint16_t dstBlk, uint16_t srcBlk, uint8_t dstRep, uint8_t srcRep)
        : dstBlkStride(dstBlk), srcBlkStride(srcBlk), dstRepStride(dstRep), srcRepStride(srcRep) {}

    uint16_t dstBlkStride = 1, srcBlkStride = 1;
    uint8_t dstRepStride = 8, srcRepStride = 8;
};

struct BinaryRepeatParams {
    BinaryRepeatParams() = default;
    BinaryRepeatParams(uint8_t dstBlk, uint8_t src0Blk, uint8_t src1Blk, uint8_t dstRep, uint8_t src0Rep, uint8_t src1Rep)
        : dstBlkStride(dstBlk), src0BlkStride(src0Blk), src1BlkStride(src1Blk),
          dstRepStride(dstRep), src0RepStride(src0Rep), src1RepStride(src1Rep) {}

    uint8_t dstBlkStride = 1, src0BlkStride = 1, src1BlkStride = 1;
    uint8_t dstRepStride = 8, src0RepStride = 8, src1RepStride = 8;
};

}  // namespace gradfuzz::api
