/* Declarations shared by the shim's source files and the generated exports. */
#ifndef GRADFUZZ_SHIM_H
#define GRADFUZZ_SHIM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* CANN's status codes. */
enum {
    SUCCESS = 0,
    INVALID_PARAMETER = 107000,
    INVALID_DEVICE = 107001,
    NO_CONTEXT = 107002,
    OUT_OF_MEMORY = 207001,
    RUNTIME_FAILURE = 500000,
    ACLOP_FAILURE = 500002,
    ACLNN_FAILURE = 561000,
};

/* launch.c: the JSON text of a kernel call, and the way into Python. */

typedef struct {
    char *bytes;
    size_t length;
    size_t capacity;
} Text;

void *allocate_zeroed(size_t size);
void put(Text *text, const char *format, ...) __attribute__((format(printf, 2, 3)));
void put_integer(Text *text, int64_t value);
void put_integers(Text *text, const int64_t *values, size_t count);
void put_bool(Text *text, bool value);
void put_real(Text *text, double value);
void put_string(Text *text, const char *value);
void put_closer(Text *text, const char *closer);

int fail(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));
int not_emulated(int status, const char *name);
int launch(Text *call, int failure);

/* memory.c */

size_t bytes_available(const void *address);

/* operand.c: what both routes know about a tensor. */

typedef struct {
    int64_t *values;
    size_t count;
} Integers;

typedef struct {
    int dtype;
    int format;
    Integers shape;
    Integers storage_shape;
} Description;

void assign_integers(Integers *integers, const int64_t *values, size_t count);
void release_description(Description *description);
void put_description(Text *text, const Description *description);

/* aclnn.c: used by the generated first phase of each kernel. */

typedef struct Tensor Tensor;
typedef struct TensorList TensorList;

Text *begin_aclnn(const char *name);
void put_tensor(Text *text, const Tensor *tensor);
void put_tensor_list(Text *text, const TensorList *list);
void put_scalar(Text *text, const Text *scalar);
void put_int_array(Text *text, const Integers *array);
int end_aclnn(Text *call, uint64_t *workspace_size, Text **executor);
int execute_aclnn(Text *executor);

#endif
