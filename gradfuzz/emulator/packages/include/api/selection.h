// Comparisons, which give a bit for each lane, and Select, which takes such bits.
#pragma once

#include "tensors.h"

namespace gradfuzz::api {

enum class CMPMODE : uint8_t { LT, GT, EQ, LE, GE, NE };

// In the first mode, every repeat uses the bits of the first.
enum class SELMODE : uint8_t { VSEL_CMPMASK_SPR, VSEL_TENSOR_SCALAR_MODE, VSEL_TENSOR_TENSOR_MODE };

}  // namespace gradfuzz::api

namespace gradfuzz {

// The second operand of a comparison or a selection: a tensor, or one value for all lanes.
template <class T> struct TensorOrScalar {
    const Operand *tensor;
    T scalar;

    void load(T *lanes, uint64_t repeat, Bits active) const {
        if (tensor) return tensor->load(lanes, repeat, active);
        for (int lane = 0; lane < lanes_for<T>(); lane++) lanes[lane] = scalar;
    }
};

template <class T> bool holds(T a, api::CMPMODE mode, T b) {
    switch (mode) {
    case api::CMPMODE::LT: return a < b;
    case api::CMPMODE::GT: return a > b;
    case api::CMPMODE::EQ: return a == b;
    case api::CMPMODE::LE: return a <= b;
    case api::CMPMODE::GE: return a >= b;
    default: return a != b;
    }
}

// A 910B compares whole repeats, whatever the mask, and packs their bits without gaps.
template <class T>
void compare_repeats(Local dst, const Operand &src0, const TensorOrScalar<T> &src1, api::CMPMODE mode, uint64_t repeats) {
    constexpr int width = lanes_for<T>();
    T a[width], b[width];
    for (uint64_t repeat = 0; repeat < repeats; repeat++) {
        check_aligned(dst);
        src0.load(a, repeat, lowest_bits(width));
        src1.load(b, repeat, lowest_bits(width));
        Bits bits = 0;
        for (int lane = 0; lane < width; lane++) bits |= Bits(holds<Wide<T>>(a[lane], mode, b[lane])) << lane;
        memcpy(write_local(dst + repeat * width / 8, width / 8), &bits, width / 8);
    }
}

inline uint64_t whole_repeats(uint32_t count, int width) {
    if (count % width)
        warn(kinds::BREAKS_LIMIT, "%s is given %u elements, and leaves out those after the last whole repeat", api_name(), count);
    return count / width;
}

// The bits for one repeat, read no further than its last active lane.
inline Bits read_bits(Local start, Bits active) {
    int bytes = 0;
    while (bytes < MAX_LANES / 8 && active >> 8 * bytes) bytes++;
    Bits bits = 0;
    memcpy(&bits, read_local(start, bytes), bytes);
    return bits;
}

template <class T>
void select_lanes(const Lanes &lanes, const Operand &dst, Local choices, const Operand &src0, const TensorOrScalar<T> &src1,
                  api::SELMODE mode) {
    T a[MAX_LANES], b[MAX_LANES];
    uint64_t bytes_per_repeat = mode == api::SELMODE::VSEL_CMPMASK_SPR ? 0 : lanes.width / 8;
    for (uint64_t repeat = 0; repeat < lanes.repeats; repeat++) {
        check_aligned(choices);
        Bits active = lanes.in(repeat);
        Bits bits = read_bits(choices + repeat * bytes_per_repeat, active);
        src0.load(a, repeat, active);
        src1.load(b, repeat, active);
        for (int lane = 0; lane < lanes.width; lane++)
            if (!(bits >> lane & 1)) a[lane] = b[lane];
        dst.store(a, repeat, active);
    }
}

}  // namespace gradfuzz

namespace gradfuzz::api {

template <class T, class U>
void Compare(const LocalTensor<U> &dst, const LocalTensor<T> &src0, const LocalTensor<T> &src1, CMPMODE mode,
             uint32_t count, Site site = Site()) {
    enter(site);
    Operand second = src1.dense();
    compare_repeats<T>(dst.start, src0.dense(), {&second}, mode, whole_repeats(count, lanes_for<T>()));
}

template <class T, class U, bool isSetMask = true>
void Compare(const LocalTensor<U> &dst, const LocalTensor<T> &src0, const LocalTensor<T> &src1, CMPMODE mode, Mask mask,
             uint8_t repeats, const BinaryRepeatParams &params, Site site = Site()) {
    enter(site);
    Operand second = src1.strided(params.src1BlkStride, params.src1RepStride);
    compare_repeats<T>(dst.start, src0.strided(params.src0BlkStride, params.src0RepStride), {&second}, mode, repeats);
}

template <class T, class U>
void CompareScalar(const LocalTensor<U> &dst, const LocalTensor<T> &src, Same<T> scalar, CMPMODE mode, uint32_t count,
                   Site site = Site()) {
    enter(site);
    compare_repeats<T>(dst.start, src.dense(), {nullptr, scalar}, mode, whole_repeats(count, lanes_for<T>()));
}

template <class T, class U, bool isSetMask = true>
void CompareScalar(const LocalTensor<U> &dst, const LocalTensor<T> &src, Same<T> scalar, CMPMODE mode, Mask mask,
                   uint8_t repeats, const UnaryRepeatParams &params, Site site = Site()) {
    enter(site);
    compare_repeats<T>(dst.start, src.strided(params.srcBlkStride, params.srcRepStride), {nullptr, scalar}, mode, repeats);
}

template <class T, class U>
void Select(const LocalTensor<T> &dst, const LocalTensor<U> &choices, const LocalTensor<T> &src0, const LocalTensor<T> &src1,
            SELMODE mode, uint32_t count, Site site = Site()) {
    enter(site);
    Operand second = src1.dense();
    select_lanes<T>(Lanes::counted(count, lanes_for<T>()), dst.dense(), choices.start, src0.dense(), {&second}, mode);
}

template <class T, class U>
void Select(const LocalTensor<T> &dst, const LocalTensor<U> &choices, const LocalTensor<T> &src0, Same<T> scalar,
            SELMODE mode, uint32_t count, Site site = Site()) {
    enter(site);
    select_lanes<T>(Lanes::counted(count, lanes_for<T>()), dst.dense(), choices.start, src0.dense(), {nullptr, scalar}, mode);
}

// Select sets the mask whatever `isSetMask` says.
template <class T, class U, bool isSetMask = true>
void Select(const LocalTensor<T> &dst, const LocalTensor<U> &choices, const LocalTensor<T> &src0, const LocalTensor<T> &src1,
            SELMODE mode, Mask mask, uint8_t repeats, const BinaryRepeatParams &params, Site site = Site()) {
    enter(site);
    Operand second = src1.strided(params.src1BlkStride, params.src1RepStride);
    select_lanes<T>(Lanes::masked(true, mask, repeats, lanes_for<T>()), dst.strided(params.dstBlkStride, params.dstRepStride),
                    choices.start, src0.strided(params.src0BlkStride, params.src0RepStride), {&second}, mode);
}

template <class T, class U, bool isSetMask = true>
void Select(const LocalTensor<T> &dst, const LocalTensor<U> &choices, const LocalTensor<T> &src0, Same<T> scalar,
            SELMODE mode, Mask mask, uint8_t repeats, const BinaryRepeatParams &params, Site site = Site()) {
    enter(site);
    select_lanes<T>(Lanes::masked(true, mask, repeats, lanes_for<T>()), dst.strided(params.dstBlkStride, params.dstRepStride),
                    choices.start, src0.strided(params.src0BlkStride, params.src0RepStride), {nullptr, scalar}, mode);
}

}  // namespace gradfuzz::api
