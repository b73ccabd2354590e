// Instructions that work lane by lane. Each is one line, below the macro that declares its forms:
// one takes a count of elements, and one a mask, repeats and strides.
//
// Results are correctly rounded, or nearly. A card's Div, Exp, Sqrt and the like are less exact.
#pragma once

#include "tensors.h"

namespace gradfuzz {

template <class T, class Formula>
void map_pairs(const Lanes &lanes, Local dst, Local src0, Local src1, const api::BinaryRepeatParams &params,
               Formula formula) {
    map_lanes<T, T, T>(lanes, {dst, sizeof(T), params.dstBlkStride, params.dstRepStride},
                       {src0, sizeof(T), params.src0BlkStride, params.src0RepStride},
                       {src1, sizeof(T), params.src1BlkStride, params.src1RepStride}, formula);
}

}  // namespace gradfuzz

namespace gradfuzz::api {

// `formula` has the element as `a`.
#define GRADFUZZ_UNARY(Name, formula)                                                                          \
    template <class T, bool isSetMask = true>                                                                  \
    void Name(const LocalTensor<T> &dst, const LocalTensor<T> &src, int32_t count, Site site = Site()) {       \
        enter(site);                                                                                           \
        map_lanes<T, T>(Lanes::counted(count, lanes_for<T>()), dst.dense(), src.dense(),                       \
                        [](Wide<T> a) { return T(formula); });                                                 \
    }                                                                                                          \
    template <class T, bool isSetMask = true>                                                                  \
    void Name(const LocalTensor<T> &dst, const LocalTensor<T> &src, Mask mask, uint8_t repeats,                \
              const UnaryRepeatParams &params, Site site = Site()) {                                           \
        enter(site);                                                                                           \
        map_lanes<T, T>(Lanes::masked(isSetMask, mask, repeats, lanes_for<T>()),                               \
                        dst.strided(params.dstBlkStride, params.dstRepStride),                                 \
                        src.strided(params.srcBlkStride, params.srcRepStride),                                 \
                        [](Wide<T> a) { return T(formula); });                                                 \
    }

GRADFUZZ_UNARY(Abs, a <= 0 ? 0 - a : a)
GRADFUZZ_UNARY(Exp, __builtin_expf(a))
GRADFUZZ_UNARY(Ln, __builtin_logf(a))
GRADFUZZ_UNARY(Not, ~a)
GRADFUZZ_UNARY(Reciprocal, 1 / a)
GRADFUZZ_UNARY(Relu, larger<Wide<T>>(a, 0))
GRADFUZZ_UNARY(Rsqrt, 1 / __builtin_sqrtf(a))
GRADFUZZ_UNARY(Sqrt, __builtin_sqrtf(a))

// `formula` has the element as `a`, and the scalar as `b`.
#define GRADFUZZ_WITH_SCALAR(Name, formula)                                                                    \
    template <class T, bool isSetMask = true>                                                                  \
    void Name(const LocalTensor<T> &dst, const LocalTensor<T> &src, Same<T> scalar, int32_t count,             \
              Site site = Site()) {                                                                            \
        enter(site);                                                                                           \
        Lanes lanes = isSetMask ? Lanes::counted(count, lanes_for<T>())                                        \
                                : Lanes::masked(false, MASK_PLACEHOLDER, 1, lanes_for<T>());                   \
        map_lanes<T, T>(lanes, dst.dense(), src.dense(),                                                       \
                        [b = Wide<T>(scalar)](Wide<T> a) { return T(formula); });                              \
    }                                                                                                          \
    template <class T, bool isSetMask = true>                                                                  \
    void Name(const LocalTensor<T> &dst, const LocalTensor<T> &src, Same<T> scalar, Mask mask,                 \
              uint8_t repeats, const UnaryRepeatParams &params, Site site = Site()) {                          \
        enter(site);                                                                                           \
        map_lanes<T, T>(Lanes::masked(isSetMask, mask, repeats, lanes_for<T>()),                               \
                        dst.strided(params.dstBlkStride, params.dstRepStride),                                 \
                        src.strided(params.srcBlkStride, params.srcRepStride),                                 \
                        [b = Wide<T>(scalar)](Wide<T> a) { return T(formula); });                              \
    }

GRADFUZZ_WITH_SCALAR(Adds, a + b)
GRADFUZZ_WITH_SCALAR(LeakyRelu, a > 0 ? a : a * b)
GRADFUZZ_WITH_SCALAR(Maxs, larger(a, b))
GRADFUZZ_WITH_SCALAR(Mins, smaller(a, b))
GRADFUZZ_WITH_SCALAR(Muls, a * b)
GRADFUZZ_WITH_SCALAR(ShiftLeft, uint64_t(a) << b)
GRADFUZZ_WITH_SCALAR(ShiftRight, int64_t(a) >> b)

// `formula` has the two elements as `a` and `b`. The instruction takes its operands for `Element`s.
#define GRADFUZZ_BINARY(Name, Element, formula)                                                                \
    template <class T, bool isSetMask = true>                                                                  \
    void Name(const LocalTensor<T> &dst, const LocalTensor<T> &src0, const LocalTensor<T> &src1,               \
              int32_t count, Site site = Site()) {                                                             \
        enter(site);                                                                                           \
        map_pairs<Element>(Lanes::counted(count, lanes_for<Element>()), dst.start, src0.start, src1.start, {}, \
                           [](Wide<Element> a, Wide<Element> b) { return Element(formula); });                 \
    }                                                                                                          \
    template <class T, bool isSetMask = true>                                                                  \
    void Name(const LocalTensor<T> &dst, const LocalTensor<T> &src0, const LocalTensor<T> &src1, Mask mask,    \
              uint8_t repeats, const BinaryRepeatParams &params, Site site = Site()) {                         \
        enter(site);                                                                                           \
        map_pairs<Element>(Lanes::masked(isSetMask, mask, repeats, lanes_for<Element>()), dst.start,           \
                           src0.start, src1.start, params,                                                     \
                           [](Wide<Element> a, Wide<Element> b) { return Element(formula); });                 \
    }

GRADFUZZ_BINARY(Add, T, a + b)
GRADFUZZ_BINARY(AddRelu, T, larger<Wide<T>>(a + b, 0))
GRADFUZZ_BINARY(Div, T, float(a) / b)
GRADFUZZ_BINARY(Max, T, larger(a, b))
GRADFUZZ_BINARY(Min, T, smaller(a, b))
GRADFUZZ_BINARY(Mul, T, a * b)
GRADFUZZ_BINARY(Sub, T, a - b)
GRADFUZZ_BINARY(SubRelu, T, larger<Wide<T>>(a - b, 0))
// A 910B has these two for 16 bits only, so their counts are of such words whatever the tensors hold.
GRADFUZZ_BINARY(And, uint16_t, a & b)
GRADFUZZ_BINARY(Or, uint16_t, a | b)

// dst += src * scalar
template <class T, class U, bool isSetMask = true>
void Axpy(const LocalTensor<T> &dst, const LocalTensor<U> &src, Same<U> scalar, Mask mask, uint8_t repeats,
          const UnaryRepeatParams &params, Site site = Site()) {
    enter(site);
    Operand sums = dst.strided(params.dstBlkStride, params.dstRepStride);
    map_lanes<T, T, U>(Lanes::masked(isSetMask, mask, repeats, lanes_for<T, U>()), sums, sums,
                       src.strided(params.srcBlkStride, params.srcRepStride),
                       [=](float sum, float a) { return T(sum + a * float(scalar)); });
}

template <class T, class U>
void Axpy(const LocalTensor<T> &dst, const LocalTensor<U> &src, Same<U> scalar, int32_t count, Site site = Site()) {
    enter(site);
    constexpr int width = lanes_for<T, U>();
    map_lanes<T, T, U>(Lanes::counted(count, width), dst.dense(width), dst.dense(width), src.dense(width),
                       [=](float sum, float a) { return T(sum + a * float(scalar)); });
}

// CANN builds the functions from here on out of several instructions, with scratch space that the
// caller may supply. Without a count, they take the whole of `src`.
#define GRADFUZZ_FUNCTION(Name, formula)                                                                       \
    template <class T, bool isReuseSource = false>                                                             \
    void Name(const LocalTensor<T> &dst, const LocalTensor<T> &src, uint32_t count, Site site = Site()) {      \
        enter(site);                                                                                           \
        map_lanes<T, T>(Lanes::counted(count, lanes_for<T>()), dst.dense(), src.dense(),                       \
                        [](float a) { return T(formula); });                                                   \
    }                                                                                                          \
    template <class T, bool isReuseSource = false>                                                             \
    void Name(const LocalTensor<T> &dst, const LocalTensor<T> &src, Site site = Site()) {                      \
        Name(dst, src, src.GetSize(), site);                                                                   \
    }                                                                                                          \
    template <class T, bool isReuseSource = false>                                                             \
    void Name(const LocalTensor<T> &dst, const LocalTensor<T> &src, const LocalTensor<uint8_t> &scratch,       \
              uint32_t count, Site site = Site()) {                                                            \
        Name(dst, src, count, site);                                                                           \
    }                                                                                                          \
    template <class T, bool isReuseSource = false>                                                             \
    void Name(const LocalTensor<T> &dst, const LocalTensor<T> &src, const LocalTensor<uint8_t> &scratch,       \
              Site site = Site()) {                                                                            \
        Name(dst, src, src.GetSize(), site);                                                                   \
    }

GRADFUZZ_FUNCTION(Acos, __builtin_acosf(a))
GRADFUZZ_FUNCTION(Asin, __builtin_asinf(a))
GRADFUZZ_FUNCTION(Atan, __builtin_atanf(a))
GRADFUZZ_FUNCTION(Ceil, __builtin_ceilf(a))
GRADFUZZ_FUNCTION(Cos, __builtin_cosf(a))
GRADFUZZ_FUNCTION(Erf, __builtin_erff(a))
GRADFUZZ_FUNCTION(Floor, __builtin_floorf(a))
GRADFUZZ_FUNCTION(Log, __builtin_logf(a))
GRADFUZZ_FUNCTION(Round, __builtin_rintf(a))
GRADFUZZ_FUNCTION(Sigmoid, 1 / (1 + __builtin_expf(-a)))
GRADFUZZ_FUNCTION(Sign, float((a > 0) - (a < 0)))
GRADFUZZ_FUNCTION(Sin, __builtin_sinf(a))
GRADFUZZ_FUNCTION(Tan, __builtin_tanf(a))
GRADFUZZ_FUNCTION(Tanh, __builtin_tanhf(a))
GRADFUZZ_FUNCTION(Trunc, __builtin_truncf(a))

#define GRADFUZZ_FUNCTION_WITH_SCALAR(Name, formula)                                                           \
    template <class T, bool isReuseSource = false>                                                             \
    void Name(const LocalTensor<T> &dst, const LocalTensor<T> &src, Same<T> scalar, uint32_t count,            \
              Site site = Site()) {                                                                            \
        enter(site);                                                                                           \
        map_lanes<T, T>(Lanes::counted(count, lanes_for<T>()), dst.dense(), src.dense(),                       \
                        [b = float(scalar)](float a) { return T(formula); });                                  \
    }                                                                                                          \
    template <class T, bool isReuseSource = false>                                                             \
    void Name(const LocalTensor<T> &dst, const LocalTensor<T> &src, const LocalTensor<uint8_t> &scratch,       \
              Same<T> scalar, uint32_t count, Site site = Site()) {                                            \
        Name(dst, src, scalar, count, site);                                                                   \
    }

GRADFUZZ_FUNCTION_WITH_SCALAR(ClampMax, smaller(a, b))
GRADFUZZ_FUNCTION_WITH_SCALAR(ClampMin, larger(a, b))
GRADFUZZ_FUNCTION_WITH_SCALAR(Power, __builtin_powf(a, b))

GRADFUZZ_BINARY(Fmod, T, __builtin_fmodf(a, b))

}  // namespace gradfuzz::api
