/* The aclop route: tensor descs, data buffers, attributes and the launch. */
#include <stdlib.h>

#include "shim.h"

typedef struct {
    Description description;
    bool on_host;
} Desc;

typedef struct {
    void *address;
    size_t size;
} Buffer;

/* The shape given here is the logical one; aclSetTensorShape gives the storage's. */
Desc *aclCreateTensorDesc(int dtype, int rank, const int64_t *shape, int format) {
    Desc *desc = allocate_zeroed(sizeof *desc);
    desc->description.dtype = dtype;
    desc->description.format = format;
    assign_integers(&desc->description.shape, shape, rank);
    assign_integers(&desc->description.storage_shape, shape, rank);
    return desc;
}

void aclDestroyTensorDesc(Desc *desc) {
    if (desc != NULL) {
        release_description(&desc->description);
        free(desc);
    }
}

int aclSetTensorFormat(Desc *desc, int format) {
    desc->description.format = format;
    return SUCCESS;
}

int aclSetTensorShape(Desc *desc, int rank, const int64_t *shape) {
    assign_integers(&desc->description.storage_shape, shape, rank);
    return SUCCESS;
}

int aclSetTensorPlaceMent(Desc *desc, int placement) {
    desc->on_host = placement != 0;
    return SUCCESS;
}

int aclGetTensorDescType(const Desc *desc) {
    return desc->description.dtype;
}

int aclGetTensorDescFormat(const Desc *desc) {
    return desc->description.format;
}

size_t aclGetTensorDescNumDims(const Desc *desc) {
    return desc->description.shape.count;
}

int aclGetTensorDescDimV2(const Desc *desc, size_t index, int64_t *size) {
    if (index >= desc->description.shape.count) {
        return fail(INVALID_PARAMETER,
                    "gradfuzz-emulator: inconsistent call: aclGetTensorDescDimV2: no dim %zu",
                    index);
    }
    *size = desc->description.shape.values[index];
    return SUCCESS;
}

Buffer *aclCreateDataBuffer(void *address, size_t size) {
    Buffer *buffer = allocate_zeroed(sizeof *buffer);
    *buffer = (Buffer){.address = address, .size = size};
    return buffer;
}

int aclDestroyDataBuffer(Buffer *buffer) {
    free(buffer);
    return SUCCESS;
}

/* Attributes are kept as the members of a JSON object. */
Text *aclopCreateAttr(void) {
    return allocate_zeroed(sizeof(Text));
}

void aclopDestroyAttr(Text *attributes) {
    if (attributes != NULL) {
        free(attributes->bytes);
        free(attributes);
    }
}

static Text *member(Text *attributes, const char *name) {
    put_string(attributes, name);
    put_closer(attributes, ":");
    return attributes;
}

int aclopSetAttrBool(Text *attributes, const char *name, uint8_t value) {
    put_bool(member(attributes, name), value);
    return SUCCESS;
}

int aclopSetAttrInt(Text *attributes, const char *name, int64_t value) {
    put_integer(member(attributes, name), value);
    return SUCCESS;
}

int aclopSetAttrDataType(Text *attributes, const char *name, int value) {
    return aclopSetAttrInt(attributes, name, value);
}

int aclopSetAttrFloat(Text *attributes, const char *name, float value) {
    put_real(member(attributes, name), value);
    return SUCCESS;
}

int aclopSetAttrString(Text *attributes, const char *name, const char *value) {
    put_string(member(attributes, name), value);
    return SUCCESS;
}

int aclopSetAttrListInt(Text *attributes, const char *name, int count, const int64_t *values) {
    put_integers(member(attributes, name), values, count);
    return SUCCESS;
}

static void put_operands(Text *call, int count, Desc *const *descs, Buffer *const *buffers) {
    put(call, "[");
    for (int i = 0; i < count; i++) {
        const Buffer *buffer = buffers[i];
        if (descs[i] == NULL || buffer == NULL) {
            put(call, "null,");
            continue;
        }
        /* The buffer of a view claims the length of the whole storage, which can overrun. */
        size_t capacity = descs[i]->on_host ? buffer->size : bytes_available(buffer->address);
        put_description(call, &descs[i]->description);
        put(call, "\"address\":%zu,\"capacity\":%zu},", (size_t)buffer->address,
            capacity < buffer->size ? capacity : buffer->size);
    }
    put_closer(call, "],");
}

int aclopCompileAndExecute(const char *name, int input_count, Desc *const *input_descs,
                           Buffer *const *inputs, int output_count, Desc *const *output_descs,
                           Buffer *const *outputs, const Text *attributes, int engine,
                           int compile_flag, const char *path, void *stream) {
    Text call = {0};
    put(&call, "[\"aclop\",");
    put_string(&call, name);
    put_operands(&call, input_count, input_descs, inputs);
    put_operands(&call, output_count, output_descs, outputs);
    put(&call, "{%s", attributes != NULL && attributes->length > 0 ? attributes->bytes : "");
    put_closer(&call, "}]");
    return launch(&call, ACLOP_FAILURE);
}

/* Used when the host reads result shapes back from the output descs. */
extern __typeof__(aclopCompileAndExecute) aclopCompileAndExecuteV2
    __attribute__((alias("aclopCompileAndExecute")));
