// Conversions between number types.
#pragma once

#include "tensors.h"

namespace gradfuzz::api {

// NONE and RINT go to the nearest, and a tie to the even one. ROUND takes a tie away from zero.
enum class RoundMode : uint8_t { CAST_NONE, CAST_RINT, CAST_FLOOR, CAST_CEIL, CAST_ROUND, CAST_TRUNC, CAST_ODD };

}  // namespace gradfuzz::api

namespace gradfuzz {

inline double round_to_whole(double value, api::RoundMode mode) {
    switch (mode) {
    case api::RoundMode::CAST_FLOOR: return __builtin_floor(value);
    case api::RoundMode::CAST_CEIL: return __builtin_ceil(value);
    case api::RoundMode::CAST_ROUND: return __builtin_round(value);
    case api::RoundMode::CAST_TRUNC: return __builtin_trunc(value);
    default: return __builtin_rint(value);
    }
}

// An integer takes the nearest value that it can hold, and zero for NaN.
template <class To, class From> To saturate(From value) {
    constexpr To highest = std::make_unsigned_t<To>(-1) >> std::is_signed_v<To>;
    constexpr To lowest = std::is_signed_v<To> ? -highest - 1 : 0;
    if (value != value) return 0;
    if (value >= From(highest)) return highest;
    return value <= From(lowest) ? lowest : To(value);
}

template <class To> To round_to_float(double value, api::RoundMode mode) {
    using Word = std::conditional_t<sizeof(To) == 2, uint16_t, uint32_t>;
    To nearest = To(value);
    if (float(nearest) == value || value != value) return nearest;
    // The bits of a float count up with its magnitude.
    Word inner_bits = __builtin_bit_cast(Word, nearest) - (__builtin_fabs(float(nearest)) > __builtin_fabs(value));
    To inner = __builtin_bit_cast(To, inner_bits);
    To outer = __builtin_bit_cast(To, Word(inner_bits + 1));
    switch (mode) {
    case api::RoundMode::CAST_FLOOR: return value < 0 ? outer : inner;
    case api::RoundMode::CAST_CEIL: return value < 0 ? inner : outer;
    case api::RoundMode::CAST_ROUND: return value - float(inner) == float(outer) - value ? outer : nearest;
    case api::RoundMode::CAST_TRUNC: return inner;
    case api::RoundMode::CAST_ODD: return inner_bits & 1 ? inner : outer;
    default: return nearest;
    }
}

template <class To, class From> To convert(From value, api::RoundMode mode) {
    if constexpr (std::is_integral_v<To> && std::is_integral_v<From>) return saturate<To>(__int128(value));
    else if constexpr (std::is_integral_v<To>) return saturate<To>(round_to_whole(float(value), mode));
    else if constexpr (std::is_same_v<To, From>) return To(round_to_whole(float(value), mode));
    else return round_to_float<To>(Wide<From>(value), mode);
}

}  // namespace gradfuzz

namespace gradfuzz::api {

template <class To, class From>
void Cast(const LocalTensor<To> &dst, const LocalTensor<From> &src, RoundMode mode, uint32_t count, Site site = Site()) {
    enter(site);
    constexpr int width = lanes_for<To, From>();
    map_lanes<To, From>(Lanes::counted(count, width), dst.dense(width), src.dense(width),
                        [=](From value) { return convert<To>(value, mode); });
}

template <class To, class From, bool isSetMask = true>
void Cast(const LocalTensor<To> &dst, const LocalTensor<From> &src, RoundMode mode, Mask mask, uint8_t repeats,
          const UnaryRepeatParams &params, Site site = Site()) {
    enter(site);
    map_lanes<To, From>(Lanes::masked(isSetMask, mask, repeats, lanes_for<To, From>()),
                        dst.strided(params.dstBlkStride, params.dstRepStride),
                        src.strided(params.srcBlkStride, params.srcRepStride),
                        [=](From value) { return convert<To>(value, mode); });
}

template <class From, class To, RoundMode mode> To ScalarCast(From value) { return convert<To>(value, mode); }

inline bfloat16_t ToBfloat16(float value) { return value; }
inline float ToFloat(bfloat16_t value) { return value; }

}  // namespace gradfuzz::api
