// Sums, maxima and minima: of each block, of each repeat, of a whole tensor, or along an axis.
#pragma once

#include "tensors.h"

namespace gradfuzz::api {

enum class ReduceOrder { ORDER_VALUE_INDEX, ORDER_INDEX_VALUE, ORDER_ONLY_VALUE, ORDER_ONLY_INDEX };

// `outter` rows that are `inner` apart, of which the first `n` elements count.
struct SumParams {
    uint32_t outter = 1, inner, n;
};

// A is the axis that stays, and R the one that is reduced.
namespace Pattern::Reduce {
struct AR {};
struct RA {};
}  // namespace Pattern::Reduce

}  // namespace gradfuzz::api

namespace gradfuzz {

enum class Reduction { SUM, MAX, MIN };

// Takes elements one at a time. A sum is added up in pairs, as a card does it.
template <class T, Reduction reduction> class Reducer {
public:
    // A card stores the index in the bits of a T.
    using Index = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;

    Index index = 0;  // of the first extreme

    void add(Wide<T> value, uint64_t position) {
        if constexpr (reduction == Reduction::SUM) {
            int level = 0;
            for (; count >> level & 1; level++) value = T(partial[level] + value);
            partial[level] = value;
        } else {
            Wide<T> &best = partial[0];
            bool is_better = value != value || (reduction == Reduction::MAX ? value > best : value < best);
            if (!count || (is_better && best == best)) best = value, index = position;
        }
        count++;
    }

    void add_lanes(const T *values, Bits active, uint64_t first_position = 0) {
        for (int lane = 0; active; lane++, active >>= 1)
            if (active & 1) add(values[lane], first_position + lane);
    }

    T result() const {
        if (reduction != Reduction::SUM) return T(partial[0]);
        Wide<T> sum = 0;
        for (int level = 0; count >> level; level++)
            if (count >> level & 1) sum = T(partial[level] + sum);
        return T(sum);
    }

    // Writes result number `n` of an instruction.
    void store(Local dst, uint64_t n, api::ReduceOrder order) const {
        using api::ReduceOrder;
        check_aligned(dst, sizeof(T));
        if (order == ReduceOrder::ORDER_ONLY_VALUE) return write_element<T>(dst, n, result());
        if (order == ReduceOrder::ORDER_ONLY_INDEX) return write_element<uint32_t>(dst, n, index);
        bool is_index_first = order == ReduceOrder::ORDER_INDEX_VALUE;
        write_element<T>(dst, 2 * n + is_index_first, result());
        write_element<Index>(dst, 2 * n + !is_index_first, index);
    }

private:
    uint32_t count = 0;
    Wide<T> partial[32] = {};  // entry `n` is the sum of 2**n elements, if that bit of `count` is set
};

constexpr api::ReduceOrder ONLY_VALUE = api::ReduceOrder::ORDER_ONLY_VALUE;

// Gives one result for each group of `group` lanes that has an active one. `dst_stride` counts the
// results of a whole repeat.
template <class T, Reduction reduction>
void reduce_groups(const Lanes &lanes, int group, Local dst, uint64_t dst_stride, const Operand &src, api::ReduceOrder order) {
    T values[MAX_LANES];
    int groups = lanes.width / group;
    for (uint64_t repeat = 0; repeat < lanes.repeats; repeat++) {
        src.load(values, repeat, lanes.in(repeat));
        for (int n = 0; n < groups; n++) {
            Bits active = lanes.in(repeat) >> n * group & lowest_bits(group);
            if (!active) continue;
            Reducer<T, reduction> reducer;
            reducer.add_lanes(values + n * group, active);
            reducer.store(dst, repeat * dst_stride * groups + n, order);
        }
    }
}

template <class T, Reduction reduction> void reduce_all(const Lanes &lanes, Local dst, const Operand &src, bool with_index) {
    T values[MAX_LANES];
    Reducer<T, reduction> reducer;
    for (uint64_t repeat = 0; repeat < lanes.repeats; repeat++) {
        src.load(values, repeat, lanes.in(repeat));
        reducer.add_lanes(values, lanes.in(repeat), repeat * src.repeat_stride * BLOCK_BYTES / sizeof(T));
    }
    if (lanes.repeats) reducer.store(dst, 0, with_index ? api::ReduceOrder::ORDER_VALUE_INDEX : ONLY_VALUE);
    reset_mask();
}

// Reduces one axis of a matrix whose rows start `row_length` elements apart.
template <class T, Reduction reduction>
void reduce_axis(Local dst, Local src, uint64_t rows, uint64_t columns, uint64_t row_length, bool keeps_rows) {
    check_aligned(dst);
    check_aligned(src);
    reset_mask();
    for (uint64_t kept = 0; kept < (keeps_rows ? rows : columns); kept++) {
        Reducer<T, reduction> reducer;
        for (uint64_t n = 0; n < (keeps_rows ? columns : rows); n++)
            reducer.add(read_element<T>(src, keeps_rows ? kept * row_length + n : n * row_length + kept), n);
        reducer.store(dst, kept, ONLY_VALUE);
    }
}

}  // namespace gradfuzz

namespace gradfuzz::api {

#define GRADFUZZ_REDUCTIONS(Name, reduction, default_order)                                                    \
    template <class T, bool isSetMask = true>                                                                  \
    void BlockReduce##Name(const LocalTensor<T> &dst, const LocalTensor<T> &src, int32_t repeats, Mask mask,   \
                           int32_t dst_stride, int32_t block_stride, int32_t repeat_stride,                    \
                           Site site = Site()) {                                                               \
        enter(site);                                                                                           \
        reduce_groups<T, reduction>(Lanes::masked(isSetMask, mask, uint8_t(repeats), lanes_for<T>()),          \
                                    BLOCK_BYTES / sizeof(T), dst.start, dst_stride,                            \
                                    src.strided(block_stride, repeat_stride), ONLY_VALUE);                     \
    }                                                                                                          \
    template <class T, bool isSetMask = true>                                                                  \
    void WholeReduce##Name(const LocalTensor<T> &dst, const LocalTensor<T> &src, Mask mask, int32_t repeats,   \
                           int32_t dst_stride, int32_t block_stride, int32_t repeat_stride,                    \
                           ReduceOrder order = default_order, Site site = Site()) {                            \
        enter(site);                                                                                           \
        reduce_groups<T, reduction>(Lanes::masked(isSetMask, mask, uint8_t(repeats), lanes_for<T>()),          \
                                    lanes_for<T>(), dst.start, dst_stride,                                     \
                                    src.strided(block_stride, repeat_stride), order);                          \
    }                                                                                                          \
    template <class T, class Axes, bool isReuseSource = false>                                                 \
    void Reduce##Name(const LocalTensor<T> &dst, const LocalTensor<T> &src, const uint32_t *shape,             \
                      bool is_padded, Site site = Site()) {                                                    \
        enter(site);                                                                                           \
        uint64_t row_length = is_padded ? round_up(shape[1], BLOCK_BYTES / sizeof(T)) : shape[1];              \
        reduce_axis<T, reduction>(dst.start, src.start, shape[0], shape[1], row_length,                        \
                                  std::is_same_v<Axes, Pattern::Reduce::AR>);                                  \
    }                                                                                                          \
    template <class T, class Axes, bool isReuseSource = false>                                                 \
    void Reduce##Name(const LocalTensor<T> &dst, const LocalTensor<T> &src, const LocalTensor<uint8_t> &scratch, \
                      const uint32_t *shape, bool is_padded, Site site = Site()) {                             \
        Reduce##Name<T, Axes>(dst, src, shape, is_padded, site);                                               \
    }

GRADFUZZ_REDUCTIONS(Sum, Reduction::SUM, ONLY_VALUE)
GRADFUZZ_REDUCTIONS(Max, Reduction::MAX, ReduceOrder::ORDER_VALUE_INDEX)
GRADFUZZ_REDUCTIONS(Min, Reduction::MIN, ReduceOrder::ORDER_VALUE_INDEX)

template <class T, bool isSetMask = true>
void ReduceSum(const LocalTensor<T> &dst, const LocalTensor<T> &src, const LocalTensor<T> &scratch, int32_t count,
               Site site = Site()) {
    enter(site);
    reduce_all<T, Reduction::SUM>(Lanes::counted(count, lanes_for<T>()), dst.start, src.dense(), false);
}

template <class T>
void ReduceSum(const LocalTensor<T> &dst, const LocalTensor<T> &src, const LocalTensor<T> &scratch, Mask mask,
               int32_t repeats, int32_t repeat_stride, Site site = Site()) {
    enter(site);
    reduce_all<T, Reduction::SUM>(Lanes::masked(true, mask, repeats, lanes_for<T>()), dst.start,
                                  src.strided(1, repeat_stride), false);
}

template <class T>
void ReduceMax(const LocalTensor<T> &dst, const LocalTensor<T> &src, const LocalTensor<T> &scratch, int32_t count,
               bool with_index = false, Site site = Site()) {
    enter(site);
    reduce_all<T, Reduction::MAX>(Lanes::counted(count, lanes_for<T>()), dst.start, src.dense(), with_index);
}

template <class T>
void ReduceMin(const LocalTensor<T> &dst, const LocalTensor<T> &src, const LocalTensor<T> &scratch, int32_t count,
               bool with_index = false, Site site = Site()) {
    enter(site);
    reduce_all<T, Reduction::MIN>(Lanes::counted(count, lanes_for<T>()), dst.start, src.dense(), with_index);
}

template <class T, bool isSetMask = true>
void RepeatReduceSum(const LocalTensor<T> &dst, const LocalTensor<T> &src, int32_t repeats, int32_t mask,
                     int32_t unused_stride, int32_t block_stride, int32_t dst_stride, int32_t repeat_stride,
                     Site site = Site()) {
    enter(site);
    reduce_groups<T, Reduction::SUM>(Lanes::masked(isSetMask, mask, uint8_t(repeats), lanes_for<T>()), lanes_for<T>(),
                                     dst.start, dst_stride, src.strided(block_stride, repeat_stride), ONLY_VALUE);
}

template <class T, int32_t axis = -1, bool isReuseSource = false, bool isBasicBlock = false>
void Sum(const LocalTensor<T> &dst, const LocalTensor<T> &src, const SumParams &params, Site site = Site()) {
    enter(site);
    if (params.outter > 1) check_aligned(src[params.inner].start);
    reduce_axis<T, Reduction::SUM>(dst.start, src.start, params.outter, params.n, params.inner, true);
}

template <class T, int32_t axis = -1, bool isReuseSource = false, bool isBasicBlock = false>
void Sum(const LocalTensor<T> &dst, const LocalTensor<T> &src, const LocalTensor<uint8_t> &scratch, const SumParams &params,
         Site site = Site()) {
    Sum(dst, src, params, site);
}

}  // namespace gradfuzz::api
