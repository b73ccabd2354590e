// What the host hands to a launch, and what it gets back. These are plain structs, for ctypes.
#pragma once

#include <stdint.h>

namespace gradfuzz {

// One of the kernel's tensor parameters.
struct Tensor {
    void *address;  // null for an optional one that is absent
    uint64_t bytes;
    const char *name;
    uint64_t is_output;
};

struct Launch {
    const Tensor *tensors;  // inputs, then outputs, as the kernel takes them
    uint64_t tensor_count;
    uint64_t workspace_bytes;  // all that tiling asked for; the launch allocates it
    const void *tiling;
    uint64_t tiling_bytes;
    uint64_t tiling_key;
    uint64_t blocks;
};

enum Severity : int32_t {
    WARNING = 0,  // correct kernels do this too
    FAULT = 1,    // the kernel is wrong, and its outputs mean nothing
    GAP = 2,      // the emulation cannot run this, so nothing is known
    // An output depends on bytes whose values the kernel cannot count on. That part may be padding
    // which the caller drops, so it comes back poisoned, and the end result decides.
    SUSPICION = 3,
};

struct Problem {
    Severity severity;
    int32_t core;
    int32_t line;
    char kind[36];  // one of the names in problems.h
    char file[512];
    char message[512];
};

}  // namespace gradfuzz
