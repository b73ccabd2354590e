/* The description of a tensor, common to the aclnn and aclop routes. */
#include <stdlib.h>
#include <string.h>

#include "shim.h"

void assign_integers(Integers *integers, const int64_t *values, size_t count) {
    free(integers->values);
    integers->values = allocate_zeroed(count * sizeof *values);
    integers->count = values != NULL ? count : 0;
    if (integers->count > 0) {
        memcpy(integers->values, values, count * sizeof *values);
    }
}

void release_description(Description *description) {
    free(description->shape.values);
    free(description->storage_shape.values);
}

/* Writes the leading members of a JSON object; the caller adds where the data lives. */
void put_description(Text *text, const Description *description) {
    put(text, "{\"handle\":%zu,\"dtype_code\":%d,\"format\":%d,\"shape\":", (size_t)description,
        description->dtype, description->format);
    put_integers(text, description->shape.values, description->shape.count);
    put(text, "\"storage_shape\":");
    put_integers(text, description->storage_shape.values, description->storage_shape.count);
}

/* Lets a kernel such as MaskedSelect tell the host how long its result turned out to be. */
void gradfuzz_set_shape(Description *description, const int64_t *sizes, size_t rank) {
    assign_integers(&description->shape, sizes, rank);
}
