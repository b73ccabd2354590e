// Bytes whose values a kernel cannot count on: unwritten memory, variables that were never set, what
// lies beside a tensor, and what one local buffer has spilled into the next.
//
// Correct kernels compute on such bytes all the time, and then drop the result. So to touch them is
// only a warning, which we call a doubt. launch.h then runs the kernel again with poison in those
// bytes. A doubt whose poison reaches an output becomes a suspicion.
#pragma once

#include "problems.h"

namespace gradfuzz {

// The shadow has one of these for each byte. SPILLED + n is a spill by warning number n.
enum Shadow : uint8_t { UNWRITTEN = 0, WRITTEN = 1, SPILLED = 2 };

struct Doubts {
    static constexpr int NONE = -1;
    static constexpr int ALL = -2;

    bool was_read[Warnings::CAPACITY] = {};
    int poisoned = NONE;  // the number of a warning, NONE or ALL
    uint8_t poison = 0;

    // What the kernel gets when it reads a byte that is in doubt.
    uint8_t read(int warning, uint8_t harmless) {
        was_read[warning] = true;
        return poisoned == ALL || poisoned == warning ? poison : harmless;
    }
};
inline Doubts doubts;

inline bool is_all_written(const uint8_t *shadow, uint64_t bytes) {
    return !bytes || (shadow[0] == WRITTEN && !memcmp(shadow, shadow + 1, bytes - 1));
}

// Gives a value to each unwritten byte that is about to be read.
inline void settle_unwritten(uint8_t *data, uint8_t *shadow, uint64_t bytes, const char *memory) {
    if (!memchr(shadow, UNWRITTEN, bytes)) return;
    int warning = warn(kinds::READS_UNWRITTEN, "%s reads %s that nothing has written", api_name(), memory);
    uint8_t value = doubts.read(warning, 0);
    for (uint64_t i = 0; i < bytes; i++) {
        if (shadow[i] != UNWRITTEN) continue;
        data[i] = value;
        shadow[i] = WRITTEN;
    }
}

}  // namespace gradfuzz
