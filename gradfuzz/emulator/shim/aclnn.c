/* The aclnn route: argument objects, and the two phases of a kernel call. */
#include <inttypes.h>
#include <stdlib.h>

#include "shim.h"

enum { DTYPE_INT64 = 9, DTYPE_UINT64 = 10, DTYPE_DOUBLE = 11, DTYPE_BOOL = 12 };

struct Tensor {
    Description description;
    Integers strides;
    int64_t offset;
    void *storage;
};

struct TensorList {
    size_t count;
    Tensor *tensors[];
};

Tensor *aclCreateTensor(const int64_t *shape, uint64_t rank, int dtype, const int64_t *strides,
                        int64_t offset, int format, const int64_t *storage_shape,
                        uint64_t storage_rank, void *storage) {
    Tensor *tensor = allocate_zeroed(sizeof *tensor);
    tensor->description.dtype = dtype;
    tensor->description.format = format;
    assign_integers(&tensor->description.shape, shape, rank);
    assign_integers(&tensor->description.storage_shape, storage_shape, storage_rank);
    assign_integers(&tensor->strides, strides, rank);
    tensor->offset = offset;
    tensor->storage = storage;
    return tensor;
}

int aclDestroyTensor(Tensor *tensor) {
    if (tensor != NULL) {
        release_description(&tensor->description);
        free(tensor->strides.values);
        free(tensor);
    }
    return SUCCESS;
}

/* The caller frees the array. */
int aclGetViewShape(const Tensor *tensor, int64_t **shape, uint64_t *rank) {
    Integers copy = {0};
    assign_integers(&copy, tensor->description.shape.values, tensor->description.shape.count);
    *shape = copy.values;
    *rank = copy.count;
    return SUCCESS;
}

void put_tensor(Text *text, const Tensor *tensor) {
    if (tensor == NULL) {
        put(text, "null,");
        return;
    }
    put_description(text, &tensor->description);
    put(text, "\"strides\":");
    put_integers(text, tensor->strides.values, tensor->strides.count);
    put(text, "\"offset\":%" PRId64 ",\"address\":%zu,\"capacity\":%zu},", tensor->offset,
        (size_t)tensor->storage, bytes_available(tensor->storage));
}

/* The list takes ownership of its tensors. */
TensorList *aclCreateTensorList(Tensor *const *tensors, uint64_t count) {
    TensorList *list = allocate_zeroed(sizeof *list + count * sizeof *tensors);
    list->count = count;
    for (size_t i = 0; i < count; i++) {
        list->tensors[i] = tensors[i];
    }
    return list;
}

int aclDestroyTensorList(TensorList *list) {
    for (size_t i = 0; list != NULL && i < list->count; i++) {
        aclDestroyTensor(list->tensors[i]);
    }
    free(list);
    return SUCCESS;
}

void put_tensor_list(Text *text, const TensorList *list) {
    put(text, "[");
    for (size_t i = 0; list != NULL && i < list->count; i++) {
        put_tensor(text, list->tensors[i]);
    }
    put_closer(text, "],");
}

/* A scalar is kept as its JSON text. */
Text *aclCreateScalar(const void *value, int dtype) {
    Text *scalar = allocate_zeroed(sizeof *scalar);
    switch (dtype) {
    case DTYPE_DOUBLE:
        put_real(scalar, *(const double *)value);
        break;
    case DTYPE_INT64:
        put_integer(scalar, *(const int64_t *)value);
        break;
    case DTYPE_UINT64:
        put(scalar, "%" PRIu64 ",", *(const uint64_t *)value);
        break;
    case DTYPE_BOOL:
        put_bool(scalar, *(const bool *)value);
        break;
    default:
        put(scalar, "{\"scalar_dtype\":%d},", dtype);
    }
    return scalar;
}

int aclDestroyScalar(Text *scalar) {
    if (scalar != NULL) {
        free(scalar->bytes);
        free(scalar);
    }
    return SUCCESS;
}

/* A list is kept as its JSON text too. It takes ownership of its scalars. */
Text *aclCreateScalarList(Text *const *scalars, uint64_t count) {
    Text *list = allocate_zeroed(sizeof *list);
    put(list, "[");
    for (size_t i = 0; i < count; i++) {
        put(list, "%s", scalars[i]->bytes);
        aclDestroyScalar(scalars[i]);
    }
    put_closer(list, "],");
    return list;
}

int aclDestroyScalarList(Text *list) {
    return aclDestroyScalar(list);
}

void put_scalar(Text *text, const Text *scalar) {
    put(text, "%s", scalar != NULL ? scalar->bytes : "null,");
}

Integers *aclCreateIntArray(const int64_t *values, uint64_t count) {
    Integers *array = allocate_zeroed(sizeof *array);
    assign_integers(array, values, count);
    return array;
}

int aclDestroyIntArray(Integers *array) {
    if (array != NULL) {
        free(array->values);
        free(array);
    }
    return SUCCESS;
}

Integers *aclCreateBoolArray(const bool *values, uint64_t count) {
    Integers *array = allocate_zeroed(sizeof *array);
    array->values = allocate_zeroed((count + 1) * sizeof *array->values);
    array->count = count;
    for (size_t i = 0; i < count; i++) {
        array->values[i] = values[i];
    }
    return array;
}

int aclDestroyBoolArray(Integers *array) {
    return aclDestroyIntArray(array);
}

/* Like a scalar, it is kept as its JSON text. */
Text *aclCreateFloatArray(const float *values, uint64_t count) {
    Text *array = allocate_zeroed(sizeof *array);
    put(array, "[");
    for (size_t i = 0; i < count; i++) {
        put_real(array, values[i]);
    }
    put_closer(array, "],");
    return array;
}

int aclDestroyFloatArray(Text *array) {
    return aclDestroyScalar(array);
}

void put_int_array(Text *text, const Integers *array) {
    if (array == NULL) {
        put(text, "null,");
    } else {
        put_integers(text, array->values, array->count);
    }
}

Text *begin_aclnn(const char *name) {
    Text *call = allocate_zeroed(sizeof *call);
    put(call, "[\"aclnn\",\"%s\",[", name);
    return call;
}

/* The executor that links the two phases is simply the serialised call. */
int end_aclnn(Text *call, uint64_t *workspace_size, Text **executor) {
    put_closer(call, "]]");
    *workspace_size = 0;
    *executor = call;
    return SUCCESS;
}

int execute_aclnn(Text *executor) {
    int status = launch(executor, ACLNN_FAILURE);
    free(executor);
    return status;
}
