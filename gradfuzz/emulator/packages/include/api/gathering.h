// Picking elements by their offsets, or by a pattern of bits.
#pragma once

#include "selection.h"

namespace gradfuzz::api {

struct GatherMaskParams {
    GatherMaskParams() = default;
    GatherMaskParams(uint8_t src0Block, uint16_t repeats, uint16_t src0Repeat, uint8_t src1Repeat)
        : src0BlockStride(src0Block), repeatTimes(repeats), src0RepeatStride(src0Repeat), src1RepeatStride(src1Repeat) {}

    uint8_t src0BlockStride = 1;
    uint16_t repeatTimes = 0, src0RepeatStride = 8;
    uint8_t src1RepeatStride = 8;
};

struct UnPadParams {
    UnPadParams() = default;
    UnPadParams(uint16_t left, uint16_t right) : leftPad(left), rightPad(right) {}

    uint16_t leftPad = 0, rightPad = 0;
};

}  // namespace gradfuzz::api

namespace gradfuzz {

// Offsets count bytes.
template <class T> void gather_lanes(const Lanes &lanes, const Operand &dst, Local src, Local offsets) {
    T values[MAX_LANES];
    for (uint64_t repeat = 0; repeat < lanes.repeats; repeat++) {
        check_aligned(offsets);
        for (int lane = 0; lane < lanes.width; lane++) {
            if (!(lanes.in(repeat) >> lane & 1)) continue;
            Local place = src + read_element<uint32_t>(offsets, repeat * lanes.width + lane);
            check_aligned(place, sizeof(T));
            values[lane] = read_element<T>(place, 0);
        }
        dst.store(values, repeat, lanes.in(repeat));
    }
}

// Patterns 1 and 2 keep one lane of two, 3 to 6 one of four, and 7 all.
inline Bits built_in_pattern(uint8_t number) {
    constexpr uint8_t BYTES[] = {0x55, 0xAA, 0x11, 0x22, 0x44, 0x88, 0xFF};
    if (number < 1 || number > 7) stop(FAULT, kinds::BREAKS_LIMIT, "GatherMask has no pattern %d", number);
    Bits bits;
    memset(&bits, BYTES[number - 1], sizeof bits);
    return bits;
}

// Packs the chosen elements into dst, and returns how many there are. With `is_counted`, each repeat
// has `count` elements, however many that is, and otherwise it has 256 bytes.
template <class T, class Chooser>
uint64_t gather_chosen(Local dst, const api::LocalTensor<T> &src, bool is_counted, uint32_t count,
                       const api::GatherMaskParams &params, Chooser chosen_in) {
    constexpr int width = lanes_for<T>();
    check_aligned(dst);
    Lanes parts = Lanes::first(is_counted ? count : width, width);
    uint64_t kept = 0;
    T values[width];
    for (uint64_t repeat = 0; repeat < params.repeatTimes; repeat++) {
        Operand row = src.strided(params.src0BlockStride, params.src0BlockStride * REPEAT_BYTES / BLOCK_BYTES);
        row.start = row.start + repeat * params.src0RepeatStride * BLOCK_BYTES;
        for (uint64_t part = 0; part < parts.repeats; part++) {
            Bits chosen = parts.in(part) & chosen_in(repeat, part, parts.in(part));
            row.load(values, part, parts.in(part));
            int length = 0;
            for (int lane = 0; lane < width; lane++)
                if (chosen >> lane & 1) values[length++] = values[lane];
            memcpy(write_local(dst + kept * sizeof(T), length * sizeof(T)), values, length * sizeof(T));
            kept += length;
        }
    }
    core->registers.mask_is_count = false;
    return kept;
}

}  // namespace gradfuzz

namespace gradfuzz::api {

template <class T>
void Gather(const LocalTensor<T> &dst, const LocalTensor<T> &src, const LocalTensor<uint32_t> &offsets, uint32_t base,
            uint32_t count, Site site = Site()) {
    enter(site);
    gather_lanes<T>(Lanes::counted(count, lanes_for<T>()), dst.dense(), src.start + base, offsets.start);
}

template <class T>
void Gather(const LocalTensor<T> &dst, const LocalTensor<T> &src, const LocalTensor<uint32_t> &offsets, uint32_t base,
            Mask mask, uint8_t repeats, uint16_t repeat_stride, Site site = Site()) {
    enter(site);
    gather_lanes<T>(Lanes::masked(true, mask, repeats, lanes_for<T>()), dst.strided(1, repeat_stride), src.start + base,
                    offsets.start);
}

template <class T, class U>
void GatherMask(const LocalTensor<T> &dst, const LocalTensor<T> &src, const LocalTensor<U> &pattern, bool is_counted,
                uint32_t count, const GatherMaskParams &params, uint64_t &kept, Site site = Site()) {
    enter(site);
    check_aligned(pattern.start);
    kept = gather_chosen(dst.start, src, is_counted, count, params, [&](uint64_t repeat, uint64_t part, Bits active) {
        return read_bits(pattern.start + (repeat * params.src1RepeatStride * BLOCK_BYTES + part * lanes_for<T>() / 8), active);
    });
}

template <class T>
void GatherMask(const LocalTensor<T> &dst, const LocalTensor<T> &src, uint8_t pattern, bool is_counted, uint32_t count,
                const GatherMaskParams &params, uint64_t &kept, Site site = Site()) {
    enter(site);
    Bits bits = built_in_pattern(pattern);
    kept = gather_chosen(dst.start, src, is_counted, count, params, [=](uint64_t, uint64_t, Bits) { return bits; });
}

// Drops the last `rightPad` columns. The host's tiling has the shape.
template <class T, class Tiling>
void UnPad(const LocalTensor<T> &dst, const LocalTensor<T> &src, const UnPadParams &params, const Tiling &tiling,
           Site site = Site()) {
    enter(site);
    GatherMaskParams rows(1, tiling.srcHeight, tiling.srcWidth * sizeof(T) / BLOCK_BYTES, 0);
    gather_chosen(dst.start, src, true, tiling.srcWidth - params.rightPad, rows,
                  [](uint64_t, uint64_t, Bits active) { return active; });
    reset_mask();
}

}  // namespace gradfuzz::api
