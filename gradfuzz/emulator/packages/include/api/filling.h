// Filling a tensor with one value, with a sequence, or with copies of a smaller tensor.
#pragma once

#include "tensors.h"

namespace gradfuzz {

// Lane `n` of all, counted across repeats, gets `value_at(n)`.
template <class T, class Formula> void fill_lanes(const Lanes &lanes, const Operand &dst, Formula value_at) {
    T values[MAX_LANES];
    for (uint64_t repeat = 0; repeat < lanes.repeats; repeat++) {
        for (int lane = 0; lane < lanes.width; lane++) values[lane] = value_at(repeat * lanes.width + lane);
        dst.store(values, repeat, lanes.in(repeat));
    }
}

template <class T> void fill_global(Global start, uint64_t count, T value) {
    constexpr uint64_t AT_ONCE = 1024;
    T values[AT_ONCE];
    for (T &each : values) each = value;
    for (uint64_t done = 0; done < count; done += AT_ONCE)
        write_global(start + done * sizeof(T), values, smaller(AT_ONCE, count - done) * sizeof(T), core->registers.atomic);
    reset_mask();
}

}  // namespace gradfuzz

namespace gradfuzz::api {

template <class T, bool isSetMask = true>
void Duplicate(const LocalTensor<T> &dst, Same<T> value, int32_t count, Site site = Site()) {
    enter(site);
    fill_lanes<T>(Lanes::counted(count, lanes_for<T>()), dst.dense(), [=](uint64_t) { return value; });
}

template <class T, bool isSetMask = true>
void Duplicate(const LocalTensor<T> &dst, Same<T> value, Mask mask, uint8_t repeats, uint16_t block_stride,
               uint8_t repeat_stride, Site site = Site()) {
    enter(site);
    fill_lanes<T>(Lanes::masked(isSetMask, mask, repeats, lanes_for<T>()), dst.strided(block_stride, repeat_stride),
                  [=](uint64_t) { return value; });
}

template <class T>
void ArithProgression(const LocalTensor<T> &dst, Same<T> first, Same<T> step, int32_t count, Site site = Site()) {
    enter(site);
    fill_lanes<T>(Lanes::counted(count, lanes_for<T>()), dst.dense(), [=](int64_t n) { return T(first + Wide<T>(n) * step); });
}

template <class T> void CreateVecIndex(const LocalTensor<T> &dst, Same<T> first, uint32_t count, Site site = Site()) {
    enter(site);
    fill_lanes<T>(Lanes::counted(count, lanes_for<T>()), dst.dense(), [=](int64_t n) { return T(first + Wide<T>(n)); });
}

template <class T>
void CreateVecIndex(const LocalTensor<T> &dst, Same<T> first, Mask mask, uint8_t repeats, uint16_t block_stride,
                    uint8_t repeat_stride, Site site = Site()) {
    enter(site);
    fill_lanes<T>(Lanes::masked(true, mask, repeats, lanes_for<T>()), dst.strided(block_stride, repeat_stride),
                  [=](int64_t n) { return T(first + Wide<T>(n)); });
}

struct BrcbRepeatParams {
    BrcbRepeatParams() = default;
    BrcbRepeatParams(uint16_t block, uint16_t repeat) : dstBlkStride(block), dstRepStride(repeat) {}

    uint16_t dstBlkStride = 1, dstRepStride = 8;
};

// Each repeat takes eight elements, and fills a block with each.
template <class T>
void Brcb(const LocalTensor<T> &dst, const LocalTensor<T> &src, uint8_t repeats, const BrcbRepeatParams &params,
          Site site = Site()) {
    enter(site);
    check_aligned(src.start);
    constexpr int width = lanes_for<T>();
    fill_lanes<T>(Lanes::counted(repeats * width, width), dst.strided(larger<int>(params.dstBlkStride, 1), params.dstRepStride),
                  [&](uint64_t n) { return read_element<T>(src.start, n * sizeof(T) / BLOCK_BYTES); });
}

template <class T, int32_t rank, int32_t axis, bool isReuseSource = false>
void Broadcast(const LocalTensor<T> &dst, const LocalTensor<T> &src, const uint32_t *dst_shape, const uint32_t *src_shape,
               Site site = Site()) {
    static_assert(rank == 1 || rank == 2, "Broadcast takes one or two axes");
    enter(site);
    check_aligned(dst.start);
    check_aligned(src.start);
    reset_mask();
    uint64_t rows = rank == 2 ? dst_shape[0] : 1, columns = dst_shape[rank - 1];
    uint64_t src_rows = rank == 2 ? src_shape[0] : 1, src_columns = src_shape[rank - 1];
    if (src_rows < rows && src_columns > 1 && columns * sizeof(T) % BLOCK_BYTES)
        warn(kinds::BREAKS_LIMIT, "Broadcast repeats a row of %lu elements, which is not whole blocks", columns);
    const T *from = (const T *)read_local(src.start, src_rows * src_columns * sizeof(T));
    T *to = (T *)write_local(dst.start, rows * columns * sizeof(T));
    // Backwards, so that dst may start where src does.
    for (uint64_t row = rows; row-- > 0;)
        for (uint64_t column = columns; column-- > 0;)
            to[row * columns + column] = from[(src_rows == 1 ? 0 : row) * src_columns + (src_columns == 1 ? 0 : column)];
}

template <class T, int32_t rank, int32_t axis, bool isReuseSource = false>
void Broadcast(const LocalTensor<T> &dst, const LocalTensor<T> &src, const uint32_t *dst_shape, const uint32_t *src_shape,
               const LocalTensor<uint8_t> &scratch, Site site = Site()) {
    Broadcast<T, rank, axis>(dst, src, dst_shape, src_shape, site);
}

// Its older spelling.
#define BroadCast Broadcast

template <class T> void InitGlobalMemory(const GlobalTensor<T> &dst, uint64_t count, Same<T> value, Site site = Site()) {
    enter(site);
    fill_global(dst.start, count, value);
}

template <class T> void Fill(const GlobalTensor<T> &dst, uint64_t count, Same<T> value, Site site = Site()) {
    enter(site);
    fill_global(dst.start, count, value);
}

template <class T> void InitOutput(const GlobalTensor<T> &dst, uint32_t count, Same<T> value = 0, Site site = Site()) {
    enter(site);
    fill_global(dst.start, count, value);
}

}  // namespace gradfuzz::api
