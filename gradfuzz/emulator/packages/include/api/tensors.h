// Views of local and global memory.
#pragma once

#include "../runtime/global_memory.h"
#include "types.h"

namespace gradfuzz {

// The argument of an operator, which cannot take a `Site` of its own.
template <class T> struct WithSite {
    WithSite(const T &value, Site site = Site()) : value(value), site(site) {}

    T value;
    Site site;
};

// An expression such as `a + b`, which is computed when it is assigned. operators.h makes them.
template <class Compute> struct Pending {
    Compute into;
};
template <class Compute> Pending(Compute) -> Pending<Compute>;

}  // namespace gradfuzz

namespace gradfuzz::api {

template <class T> class LocalTensor {
public:
    using PrimType = T;

    LocalTensor() = default;
    LocalTensor(Local start, uint32_t bytes) : start(start), bytes(bytes) {}

    LocalTensor operator[](uint32_t index) const {
        uint32_t skipped = index * sizeof(T);
        return {start + skipped, bytes - skipped};
    }

    template <class U> LocalTensor<U> ReinterpretCast() const { return {start, bytes}; }

    T GetValue(uint32_t index, Site site = Site()) const {
        enter(site);
        return read_element<T>(start, index);
    }

    template <class U> void SetValue(uint32_t index, U value, Site site = Site()) const {
        enter(site);
        write_element<T>(start, index, T(value));
    }

    // The kernel may read or write through the reference, so it counts as a read.
    T &operator()(WithSite<uint32_t> index) const {
        enter(index.site, "LocalTensor()");
        return *(T *)read_local(start + index.value * sizeof(T), sizeof(T));
    }

    template <class Compute> void operator=(const Pending<Compute> &expression) const { expression.into(*this); }

    uint32_t GetSize() const { return bytes / sizeof(T); }
    uint32_t GetLength() const { return bytes; }
    void SetSize(uint32_t size) { bytes = size * sizeof(T); }

    // The rest is for the emulation.
    Operand strided(uint32_t block_stride, uint32_t repeat_stride) const {
        return {start, sizeof(T), block_stride, repeat_stride};
    }

    Operand dense(int lanes = lanes_for<T>()) const { return strided(1, lanes * sizeof(T) / BLOCK_BYTES); }

    Local start;
    uint32_t bytes = 0;
};

enum class CacheMode { CACHE_MODE_DISABLE, CACHE_MODE_NORMAL, CACHE_MODE_LAST, CACHE_MODE_PERSISTENT };

// A card does not hold a kernel to the size that it declares, so we check against the real tensor.
template <class T> class GlobalTensor {
public:
    using PrimType = T;

    void SetGlobalBuffer(const T *address, uint64_t size = 0) {
        start = {regions.near(address), (uint8_t *)address};
        declared_size = size;
    }

    GlobalTensor operator[](uint64_t index) const {
        GlobalTensor rest;
        rest.start = start + index * sizeof(T);
        rest.declared_size = declared_size - index;
        return rest;
    }

    T GetValue(uint64_t index, Site site = Site()) const {
        enter(site);
        T value;
        read_global(&value, start + index * sizeof(T), sizeof(T));
        return value;
    }

    void SetValue(uint64_t index, T value, Site site = Site()) const {
        enter(site);
        write_global(start + index * sizeof(T), &value, sizeof(T));
    }

    // What `tensor(index)` gives in place of a reference, so that reads and writes are checked.
    struct Element {
        GlobalTensor at;
        Site site;

        operator T() const { return at.GetValue(0, site); }
        void operator=(T value) const { at.SetValue(0, value, site); }
        void operator=(const Element &other) const { *this = T(other); }
        void operator+=(T value) const { *this = T(*this) + value; }
    };

    Element operator()(WithSite<uint64_t> index) const { return {(*this)[index.value], index.site}; }

    T *GetPhyAddr(uint64_t index = 0) const { return (T *)start.address + index; }
    uint64_t GetSize() const { return declared_size; }
    void SetL2CacheHint(CacheMode) {}

    Global start;

private:
    uint64_t declared_size = 0;
};

}  // namespace gradfuzz::api
