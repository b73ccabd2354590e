// Checked access to global memory.
//
// The kernel works on copies of its tensors, which lie far apart. So a stray address still shows
// which tensor was meant, a stray pointer harms nothing of the host's, and a launch can be repeated.
#pragma once

#include <sys/mman.h>

#include "cores.h"
#include "doubts.h"

namespace gradfuzz {

// CANN keeps the start of the workspace for itself.
constexpr uint64_t SYSTEM_WORKSPACE_BYTES = 16 << 20;

// The copy of one tensor, or the workspace.
struct Region {
    static constexpr int64_t MARGIN = int64_t(1) << 30;
    static constexpr int64_t PAGE = 1 << 16;

    const char *name;
    void *original;  // null for the workspace
    int64_t bytes;
    uint8_t *data;
    uint8_t *shadow;  // only the workspace has one, since the host may have filled any tensor

    bool is_near(const void *address) const {
        int64_t offset = (const uint8_t *)address - data;
        return -MARGIN <= offset && offset < bytes + MARGIN;
    }

    bool map() {
        void *start = mmap(nullptr, mapped_bytes(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (start == MAP_FAILED) return false;
        data = (uint8_t *)start + MARGIN;
        if (!original) shadow = (uint8_t *)malloc(bytes + 1);
        return mprotect(data, round_up(bytes + 1, PAGE), PROT_READ | PROT_WRITE) == 0;
    }

    void unmap() {
        if (data) munmap(data - MARGIN, mapped_bytes());
        free(shadow);
    }

    void reset() {
        if (original) memcpy(data, original, bytes);
        else memset(shadow, UNWRITTEN, bytes);
    }

private:
    int64_t mapped_bytes() const { return bytes + 2 * MARGIN; }
};

struct Regions {
    static constexpr int CAPACITY = 128;

    Region all[CAPACITY];
    int count;
    Region *workspace;

    Region *begin() { return all; }
    Region *end() { return all + count; }

    // Parameters at one address share a region, as the input and output of an in-place op must.
    Region *add(const char *name, void *original, int64_t bytes) {
        for (Region &region : *this) {
            if (!original || region.original != original) continue;
            if (bytes > region.bytes) region.bytes = bytes;
            return &region;
        }
        all[count] = Region{name, original, bytes};
        return &all[count++];
    }

    Region *near(const void *address) {
        for (Region &region : *this)
            if (region.is_near(address)) return &region;
        return nullptr;
    }
};
inline Regions regions;

// An address in global memory, and the region that it was derived from.
struct Global {
    Region *region = nullptr;
    uint8_t *address = nullptr;

    Global operator+(uint64_t bytes) const { return {region, address + bytes}; }
};

// The part of an access that lies inside its region.
struct Overlap {
    int64_t offset;  // of the access, in the region
    int64_t first;   // these two count from the start of the access
    int64_t bytes;
};

inline Overlap overlap_of(Global place, int64_t bytes, const char *verb) {
    if (!place.region && uint64_t(place.address) < Region::MARGIN)
        stop(FAULT, kinds::CRASHES, "%s %s a GlobalTensor that is null", api_name(), verb);
    if (!place.region)
        stop(GAP, kinds::NOT_EMULATED, "%s %s an address that comes from none of the kernel's parameters", api_name(), verb);
    spend(4 + bytes / REPEAT_BYTES);
    int64_t offset = place.address - place.region->data;
    if (offset >= place.region->bytes || offset <= -bytes) return {offset, 0, 0};
    int64_t first = offset < 0 ? -offset : 0;
    int64_t end = offset + bytes > place.region->bytes ? place.region->bytes - offset : bytes;
    return {offset, first, end - first};
}

inline void settle_workspace(const Region &region, int64_t offset, int64_t bytes) {
    if (region.shadow && bytes)
        settle_unwritten(region.data + offset, region.shadow + offset, bytes, "workspace");
}

__attribute__((noinline)) inline void read_global(void *destination, Global place, int64_t bytes) {
    if (!bytes) return;
    // A core that only reads may be polling for what another has yet to write.
    if (++core->registers.reads_since_write % 1000 == 0) let_others_run();
    Overlap inside = overlap_of(place, bytes, "reads");
    const Region &region = *place.region;
    if (inside.bytes < bytes) {
        int warning = warn(kinds::READS_PAST_TENSOR, "%s reads %ld bytes at byte %ld of %s, which has %ld",
                           api_name(), bytes, inside.offset, region.name, region.bytes);
        memset(destination, doubts.read(warning, 0), bytes);
    }
    settle_workspace(region, inside.offset + inside.first, inside.bytes);
    memcpy((uint8_t *)destination + inside.first, place.address + inside.first, inside.bytes);
}

// Correct kernels write a little past the end in two ways. They fill a tensor's last block, since
// allocators round up. And they pad a row that is to be added with zeros, which change nothing.
inline bool is_harmless_overrun(const Region &region, Overlap inside, const uint8_t *source, int64_t bytes, Atomic atomic) {
    if (inside.offset < 0) return false;
    if (inside.offset <= int64_t(round_up(region.bytes, BLOCK_BYTES)) - bytes) return true;
    int64_t beyond = bytes - inside.bytes;
    return inside.bytes && beyond < BLOCK_BYTES && atomic.does_nothing && atomic.does_nothing(source + inside.bytes, beyond);
}

__attribute__((noinline)) inline void write_global(Global place, const void *source, int64_t bytes, Atomic atomic = {}) {
    if (!bytes) return;
    core->registers.reads_since_write = 0;
    Overlap inside = overlap_of(place, bytes, "writes");
    const Region &region = *place.region;
    if (inside.bytes < bytes) {
        const char *format = "%s writes %ld bytes at byte %ld of %s, which has %ld";
        if (!is_harmless_overrun(region, inside, (const uint8_t *)source, bytes, atomic))
            stop(FAULT, kinds::WRITES_PAST_TENSOR, format, api_name(), bytes, inside.offset, region.name, region.bytes);
        warn(kinds::WRITES_PAST_TENSOR, format, api_name(), bytes, inside.offset, region.name, region.bytes);
    }
    if (atomic.combine) {
        settle_workspace(region, inside.offset, inside.bytes);
        atomic.combine(place.address, (const uint8_t *)source, inside.bytes);
    } else {
        memcpy(place.address, source, inside.bytes);
    }
    if (region.shadow) memset(region.shadow + inside.offset, WRITTEN, inside.bytes);
}

}  // namespace gradfuzz
