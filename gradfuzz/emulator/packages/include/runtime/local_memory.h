// Checked access to a core's UB.
#pragma once

#include "cores.h"
#include "doubts.h"

namespace gradfuzz {

// An address in the UB, and the buffer that it was derived from.
struct Local {
    Buffer *buffer = nullptr;
    uint32_t address = 0;

    Local operator+(uint64_t bytes) const { return {buffer, uint32_t(address + bytes)}; }

    bool buffer_has(uint32_t other) const { return other - buffer->start < buffer->bytes; }
};

inline void check_aligned(Local place, uint32_t unit = BLOCK_BYTES) {
    if (place.address % unit)
        stop(FAULT, kinds::MISALIGNED, "%s has an operand at byte %u of the UB, which is no multiple of %u",
             api_name(), place.address, unit);
}

inline void check_inside_ub(Local place, uint64_t bytes, const char *verb) {
    if (!place.buffer)
        stop(FAULT, kinds::OVERFLOWS_LOCAL, "%s %s a LocalTensor that has no buffer", api_name(), verb);
    if (place.address + bytes > UB_BYTES)
        stop(FAULT, kinds::OVERFLOWS_LOCAL, "%s %s %lu bytes at byte %d of the UB, which has %u", api_name(),
             verb, bytes, int32_t(place.address), UB_BYTES);
    spend(1 + bytes / REPEAT_BYTES);
}

__attribute__((noinline)) inline const uint8_t *read_local(Local place, uint64_t bytes) {
    if (!bytes) return core->ub;
    check_inside_ub(place, bytes, "reads");
    uint8_t *data = core->ub + place.address;
    uint8_t *shadow = core->shadow + place.address;
    if (is_all_written(shadow, bytes)) return data;
    settle_unwritten(data, shadow, bytes, "local memory");
    for (uint32_t i = 0; i < bytes; i++) {
        // A kernel may read back what it spilled. Only the buffer that was spilled into is harmed.
        if (shadow[i] >= SPILLED && place.buffer_has(place.address + i))
            data[i] = doubts.read(shadow[i] - SPILLED, data[i]);
    }
    return data;
}

// Returns the bytes for the caller to fill.
__attribute__((noinline)) inline uint8_t *write_local(Local place, uint64_t bytes) {
    if (!bytes) return core->ub;
    check_inside_ub(place, bytes, "writes");
    uint8_t *shadow = core->shadow + place.address;
    memset(shadow, WRITTEN, bytes);
    if (!place.buffer_has(place.address) || !place.buffer_has(place.address + bytes - 1)) {
        int warning = warn(kinds::OVERFLOWS_LOCAL, "%s writes %lu bytes at byte %d of a local buffer of %u",
                           api_name(), bytes, int32_t(place.address - place.buffer->start), place.buffer->bytes);
        for (uint32_t i = 0; i < bytes; i++)
            if (!place.buffer_has(place.address + i)) shadow[i] = SPILLED + warning;
    }
    return core->ub + place.address;
}

// For bytes that an instruction leaves with arbitrary values.
inline void spoil_local(Local place, uint64_t bytes) {
    uint8_t *data = write_local(place, bytes);
    memset(core->shadow + (data - core->ub), UNWRITTEN, bytes);
}

template <class T> T read_element(Local start, uint64_t index) {
    T value;
    memcpy(&value, read_local(start + index * sizeof(T), sizeof(T)), sizeof(T));
    return value;
}

template <class T> void write_element(Local start, uint64_t index, T value) {
    memcpy(write_local(start + index * sizeof(T), sizeof(T)), &value, sizeof(T));
}

}  // namespace gradfuzz
