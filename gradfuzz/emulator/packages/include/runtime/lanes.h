// How a vector instruction walks its operands: in repeats of 256 bytes, each under a mask of lanes.
#pragma once

#include <type_traits>

#include "local_memory.h"

namespace gradfuzz {

constexpr int MAX_LANES = 128;
using Bits = unsigned __int128;

constexpr Bits lowest_bits(uint64_t count) {
    return count >= MAX_LANES ? ~Bits(0) : (Bits(1) << count) - 1;
}

inline int trailing_zeros(Bits bits) {
    if (uint64_t(bits)) return __builtin_ctzll(uint64_t(bits));
    return bits ? 64 + __builtin_ctzll(uint64_t(bits >> 64)) : MAX_LANES;
}

// How many lanes a repeat has, which the widest of its types decides.
template <class... T> constexpr int lanes_for() {
    size_t widest = 2;
    ((widest = sizeof(T) > widest ? sizeof(T) : widest), ...);
    return REPEAT_BYTES / widest;
}

// The `mask` argument of an API function: a number of lanes, or two words with a bit for each lane.
struct Mask {
    Mask(uint64_t count) : count(count) {}
    template <class Word> Mask(const Word *words) : words((const uint64_t *)words) {}

    uint64_t count = 0;
    const uint64_t *words = nullptr;
};

inline void set_mask(Mask mask, int width) {
    Registers &registers = core->registers;
    if (mask.words) {
        // Kernels give only one word for the types whose lanes fit in one.
        registers.mask = width > 64 ? Bits(mask.words[1]) << 64 | mask.words[0] : mask.words[0];
    } else if (registers.mask_is_count) {
        registers.mask = mask.count;
    } else {
        if (mask.count > uint64_t(width))
            warn(kinds::BREAKS_LIMIT, "%s has a mask of %lu, but a repeat has %d lanes", api_name(), mask.count, width);
        registers.mask = lowest_bits(mask.count);
    }
}

inline void reset_mask() {
    core->registers.mask = ~Bits(0);
    core->registers.mask_is_count = false;
}

// The lanes that one instruction computes.
struct Lanes {
    int width;
    uint64_t repeats;
    Bits in_most;
    Bits in_last;

    Bits in(uint64_t repeat) const { return repeat + 1 == repeats ? in_last : in_most; }

    static Lanes first(uint64_t count, int width) {
        return {width, (count + width - 1) / width, lowest_bits(width), lowest_bits((count - 1) % width + 1)};
    }

    // For the form of a call that takes a count. It leaves the mask reset.
    __attribute__((noinline)) static Lanes counted(uint32_t count, int width) {
        reset_mask();
        return first(count, width);
    }

    // For the form that takes a mask and repeats. Without `is_set`, the mask that was set last holds.
    __attribute__((noinline)) static Lanes masked(bool is_set, Mask mask, uint64_t repeats, int width) {
        if (is_set) set_mask(mask, width);
        const Registers &registers = core->registers;
        if (registers.mask_is_count) return first(uint32_t(registers.mask), width);
        Bits bits = registers.mask & lowest_bits(width);
        return {width, repeats, bits, bits};
    }
};

// One operand of an instruction. Strides count blocks of 32 bytes.
struct Operand {
    Local start;
    uint32_t element_bytes;
    uint32_t block_stride;
    uint32_t repeat_stride;

    // Copies the active lanes of one repeat into an array that has a place for every lane.
    __attribute__((noinline)) void load(void *lanes, uint64_t repeat, Bits active) const {
        while (active) {
            Span span = take_span(repeat, active);
            memcpy((uint8_t *)lanes + span.offset, read_local(span.place, span.bytes), span.bytes);
        }
    }

    __attribute__((noinline)) void store(const void *lanes, uint64_t repeat, Bits active) const {
        while (active) {
            Span span = take_span(repeat, active);
            memcpy(write_local(span.place, span.bytes), (const uint8_t *)lanes + span.offset, span.bytes);
        }
    }

private:
    struct Span {
        Local place;
        uint32_t offset;  // in the array of lanes
        uint32_t bytes;
    };

    // Removes from `active` its first lanes that are neighbours in memory.
    Span take_span(uint64_t repeat, Bits &active) const {
        check_aligned(start);
        int first = trailing_zeros(active);
        uint32_t offset = first * element_bytes;
        uint32_t bytes = trailing_zeros(~(active >> first)) * element_bytes;
        uint32_t left_in_block = BLOCK_BYTES - offset % BLOCK_BYTES;
        if (block_stride != 1 && bytes > left_in_block) bytes = left_in_block;
        active &= ~lowest_bits(first + bytes / element_bytes);
        uint64_t block = repeat * repeat_stride + offset / BLOCK_BYTES * block_stride;
        return {start + (block * BLOCK_BYTES + offset % BLOCK_BYTES), offset, bytes};
    }
};

// Applies `formula` to each lane. A repeat is read whole before it is written, as on a card.
template <class Result, class A, class Formula>
void map_lanes(const Lanes &lanes, const Operand &dst, const Operand &src, Formula formula) {
    Result results[MAX_LANES];
    A a[MAX_LANES] = {};
    for (uint64_t repeat = 0; repeat < lanes.repeats; repeat++) {
        src.load(a, repeat, lanes.in(repeat));
        for (int lane = 0; lane < lanes.width; lane++) results[lane] = formula(a[lane]);
        dst.store(results, repeat, lanes.in(repeat));
    }
}

template <class Result, class A, class B, class Formula>
void map_lanes(const Lanes &lanes, const Operand &dst, const Operand &src0, const Operand &src1, Formula formula) {
    Result results[MAX_LANES];
    A a[MAX_LANES] = {};
    B b[MAX_LANES] = {};
    for (uint64_t repeat = 0; repeat < lanes.repeats; repeat++) {
        src0.load(a, repeat, lanes.in(repeat));
        src1.load(b, repeat, lanes.in(repeat));
        for (int lane = 0; lane < lanes.width; lane++) results[lane] = formula(a[lane], b[lane]);
        dst.store(results, repeat, lanes.in(repeat));
    }
}

}  // namespace gradfuzz
