// Copies between global memory and the UB, and the atomic modes that they obey.
#pragma once

#include "tensors.h"

namespace gradfuzz::api {

// `blockCount` rows of `blockLen`, with the strides as the gaps between them. DataCopy counts all in
// blocks of 32 bytes. DataCopyPad counts in bytes, but for the gap in the UB.
struct DataCopyParams {
    DataCopyParams() = default;
    DataCopyParams(uint16_t count, uint16_t length, uint16_t src, uint16_t dst)
        : blockCount(count), blockLen(length), srcStride(src), dstStride(dst) {}

    uint16_t blockCount = 1, blockLen = 0, srcStride = 0, dstStride = 0;
};

struct DataCopyExtParams {
    DataCopyExtParams() = default;
    DataCopyExtParams(uint16_t count, uint32_t length, uint32_t src, uint32_t dst, uint32_t reserved)
        : blockCount(count), blockLen(length), srcStride(src), dstStride(dst), rsv(reserved) {}

    uint16_t blockCount = 1;
    uint32_t blockLen = 0, srcStride = 0, dstStride = 0, rsv = 0;
};

template <class T> struct DataCopyPadExtParams {
    DataCopyPadExtParams() = default;
    DataCopyPadExtParams(bool pad, uint8_t left, uint8_t right, T value)
        : isPad(pad), leftPadding(left), rightPadding(right), paddingValue(value) {}

    bool isPad = false;
    uint8_t leftPadding = 0, rightPadding = 0;
    T paddingValue = T(0);
};

// Its value is the bits of an element.
using DataCopyPadParams = DataCopyPadExtParams<uint64_t>;

}  // namespace gradfuzz::api

namespace gradfuzz {

// The rows of a copy, all in bytes.
struct Rows {
    uint64_t count, bytes, source_gap, destination_gap;

    static Rows in_blocks(const api::DataCopyParams &params) {
        return {params.blockCount, params.blockLen * BLOCK_BYTES, params.srcStride * BLOCK_BYTES,
                params.dstStride * BLOCK_BYTES};
    }

    template <class Params> static Rows into_ub(const Params &params) {
        return {params.blockCount, params.blockLen, params.srcStride, uint64_t(params.dstStride) * BLOCK_BYTES};
    }

    template <class Params> static Rows out_of_ub(const Params &params) {
        return {params.blockCount, params.blockLen, uint64_t(params.srcStride) * BLOCK_BYTES, params.dstStride};
    }

    // A count is rounded down to whole blocks.
    static Rows counted(uint32_t count, uint32_t element_bytes) {
        if (count * element_bytes % BLOCK_BYTES)
            warn(kinds::BREAKS_LIMIT, "%s is given %u elements, and leaves out those after the last whole block",
                 api_name(), count);
        return in_blocks({1, uint16_t(count / (BLOCK_BYTES / element_bytes)), 0, 0});
    }

    void check(Local place) const {
        constexpr uint64_t MAX_ROWS = 4095;
        if (count > MAX_ROWS) warn(kinds::BREAKS_LIMIT, "%s copies %lu rows, and %lu is the most", api_name(), count, MAX_ROWS);
        if (count && bytes) check_aligned(place);
    }
};

// What goes on either side of a row in the UB.
struct Padding {
    uint32_t element_bytes = 1;
    uint32_t left_bytes = 0, right_bytes = 0;
    const void *value = nullptr;  // null if the kernel gave none

    template <class T, class Value> static Padding of(const api::DataCopyPadExtParams<Value> &params) {
        constexpr uint32_t size = sizeof(T);
        return {size, params.leftPadding * size, params.rightPadding * size, params.isPad ? &params.paddingValue : nullptr};
    }

    // Unless padding was asked for, the slack after a row repeats the row's first element.
    void fill(Local place, uint64_t bytes, const uint8_t *row) const {
        const uint8_t *element = left_bytes || right_bytes ? (const uint8_t *)value : row;
        if (!element) return spoil_local(place, bytes);
        uint8_t *data = write_local(place, bytes);
        for (uint64_t i = 0; i < bytes; i++) data[i] = element[(place.address + i) % element_bytes];
    }
};

__attribute__((noinline)) inline void copy_rows(Local dst, Global src, const Rows &rows, const Padding &padding = {}) {
    rows.check(dst);
    if (padding.left_bytes > BLOCK_BYTES || padding.right_bytes > BLOCK_BYTES)
        warn(kinds::BREAKS_LIMIT, "%s pads by more than 32 bytes", api_name());
    uint64_t data_end = padding.left_bytes + rows.bytes;
    uint64_t padded = round_up(data_end + padding.right_bytes, BLOCK_BYTES);
    for (uint64_t row = 0; row < rows.count && rows.bytes; row++) {
        Local start = dst + row * (padded + rows.destination_gap);
        uint8_t *data = write_local(start + padding.left_bytes, rows.bytes);
        read_global(data, src + row * (rows.bytes + rows.source_gap), rows.bytes);
        padding.fill(start, padding.left_bytes, data);
        padding.fill(start + data_end, padded - data_end, data);
    }
}

__attribute__((noinline)) inline void copy_rows(Global dst, Local src, const Rows &rows) {
    rows.check(src);
    for (uint64_t row = 0; row < rows.count; row++) {
        const uint8_t *data = read_local(src + row * (round_up(rows.bytes, BLOCK_BYTES) + rows.source_gap), rows.bytes);
        write_global(dst + row * (rows.bytes + rows.destination_gap), data, rows.bytes, core->registers.atomic);
    }
}

__attribute__((noinline)) inline void copy_rows(Local dst, Local src, const Rows &rows) {
    rows.check(dst);
    rows.check(src);
    for (uint64_t row = 0; row < rows.count; row++) {
        const uint8_t *data = read_local(src + row * (rows.bytes + rows.source_gap), rows.bytes);
        memmove(write_local(dst + row * (rows.bytes + rows.destination_gap), rows.bytes), data, rows.bytes);
    }
}

template <class T> T sum_of(T a, T b) { return a + b; }

template <class T, Wide<T> combine(Wide<T>, Wide<T>)>
void combine_into(uint8_t *destination, const uint8_t *source, uint64_t bytes) {
    T *held = (T *)destination;
    const T *brought = (const T *)source;
    for (uint64_t i = 0; i < bytes / sizeof(T); i++) held[i] = T(combine(held[i], brought[i]));
}

template <class T> bool are_zeros(const uint8_t *source, uint64_t bytes) {
    for (uint64_t i = 0; i < bytes / sizeof(T); i++)
        if (Wide<T>(((const T *)source)[i]) != 0) return false;
    return true;
}

}  // namespace gradfuzz

namespace gradfuzz::api {

template <class T> void SetAtomicAdd() { core->registers.atomic = {combine_into<T, sum_of>, are_zeros<T>}; }
template <class T> void SetAtomicMax() { core->registers.atomic = {combine_into<T, larger>}; }
template <class T> void SetAtomicMin() { core->registers.atomic = {combine_into<T, smaller>}; }
inline void SetAtomicNone() { core->registers.atomic = {}; }

// Either side may be local or global.
template <class T, template <class> class To, template <class> class From>
void DataCopy(const To<T> &dst, const From<T> &src, uint32_t count, Site site = Site()) {
    enter(site);
    copy_rows(dst.start, src.start, Rows::counted(count, sizeof(T)));
}

template <class T, template <class> class To, template <class> class From>
void DataCopy(const To<T> &dst, const From<T> &src, const DataCopyParams &params, Site site = Site()) {
    enter(site);
    copy_rows(dst.start, src.start, Rows::in_blocks(params));
}

template <class T>
void DataCopyPad(const LocalTensor<T> &dst, const GlobalTensor<T> &src, const DataCopyParams &params,
                 const DataCopyPadParams &padding, Site site = Site()) {
    enter(site);
    copy_rows(dst.start, src.start, Rows::into_ub(params), Padding::of<T>(padding));
}

template <class T>
void DataCopyPad(const LocalTensor<T> &dst, const GlobalTensor<T> &src, const DataCopyExtParams &params,
                 const DataCopyPadExtParams<Same<T>> &padding, Site site = Site()) {
    enter(site);
    copy_rows(dst.start, src.start, Rows::into_ub(params), Padding::of<T>(padding));
}

template <class T>
void DataCopyPad(const GlobalTensor<T> &dst, const LocalTensor<T> &src, const DataCopyParams &params, Site site = Site()) {
    enter(site);
    copy_rows(dst.start, src.start, Rows::out_of_ub(params));
}

template <class T>
void DataCopyPad(const GlobalTensor<T> &dst, const LocalTensor<T> &src, const DataCopyExtParams &params, Site site = Site()) {
    enter(site);
    copy_rows(dst.start, src.start, Rows::out_of_ub(params));
}

struct CopyRepeatParams {
    CopyRepeatParams() = default;
    CopyRepeatParams(uint16_t dstBlock, uint16_t srcBlock, uint16_t dstRepeat, uint16_t srcRepeat)
        : dstStride(dstBlock), srcStride(srcBlock), dstRepeatSize(dstRepeat), srcRepeatSize(srcRepeat) {}

    uint16_t dstStride = 1, srcStride = 1, dstRepeatSize = 8, srcRepeatSize = 8;
};

template <class T, bool isSetMask = true>
void Copy(const LocalTensor<T> &dst, const LocalTensor<T> &src, Mask mask, uint8_t repeats,
          const CopyRepeatParams &params, Site site = Site()) {
    enter(site);
    map_lanes<T, T>(Lanes::masked(isSetMask, mask, repeats, lanes_for<T>()), dst.strided(params.dstStride, params.dstRepeatSize),
                    src.strided(params.srcStride, params.srcRepeatSize), [](T value) { return value; });
}

}  // namespace gradfuzz::api
