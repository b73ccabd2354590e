/* libnnopbase.so, through which a custom-op package describes a call of an Ascend C kernel.
 *
 * The executor is the call's JSON text, with one [role, index, value] for each argument. The whole
 * launch happens in aclnn's first phase: packages raise an error of the second without the GIL.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>

#include "shim.h"

enum { NULL_ARGUMENT = 161001 };

Text *NnopbaseGetExecutor(void *space, const char *op_type) {
    /* The name is a constant of the package's library, so its address tells which package calls. */
    Dl_info library = {0};
    dladdr(op_type, &library);
    Text *call = allocate_zeroed(sizeof *call);
    put(call, "[\"ascend_c\",");
    put_string(call, op_type);
    put_string(call, library.dli_fname);
    return call;
}

static void begin_argument(Text *call, const char *role, uint32_t index) {
    put(call, "[\"%s\",%u,", role, index);
}

static int end_argument(Text *call) {
    put_closer(call, "],");
    return SUCCESS;
}

static int add_tensor(Text *call, const char *role, const Tensor *tensor, uint32_t index) {
    begin_argument(call, role, index);
    put_tensor(call, tensor);
    return end_argument(call);
}

/* An attribute travels as the bytes that the tiling function will read. */
static int add_bytes(Text *call, const char *role, const void *bytes, size_t size, uint32_t index) {
    begin_argument(call, role, index);
    put(call, "[");
    for (size_t i = 0; bytes != NULL && i < size; i++) {
        put_integer(call, ((const uint8_t *)bytes)[i]);
    }
    put_closer(call, "],");
    return end_argument(call);
}

int NnopbaseAddInput(Text *call, const Tensor *tensor, uint32_t index) {
    return add_tensor(call, "input", tensor, index);
}

int NnopbaseAddIgnoreContinuesInput(Text *call, const Tensor *tensor, uint32_t index) {
    return add_tensor(call, "strided input", tensor, index);
}

int NnopbaseAddOutput(Text *call, const Tensor *tensor, uint32_t index) {
    return add_tensor(call, "output", tensor, index);
}

int NnopbaseAddAttrWithDtype(Text *call, const void *value, size_t size, uint32_t index) {
    return add_bytes(call, "attribute", value, size, index);
}

static int add_array(Text *call, const char *role, const Integers *array, uint32_t index) {
    begin_argument(call, role, index);
    put_int_array(call, array);
    return end_argument(call);
}

int NnopbaseAddIntArrayAttr(Text *call, const Integers *array, uint32_t index) {
    return add_array(call, "ints", array, index);
}

int NnopbaseAddBoolArrayAttr(Text *call, const Integers *array, uint32_t index) {
    return add_array(call, "bools", array, index);
}

int NnopbaseAddFloatArrayAttr(Text *call, const Text *array, uint32_t index) {
    begin_argument(call, "floats", index);
    put(call, "%s", array != NULL ? array->bytes : "null,");
    return end_argument(call);
}

/* Only an op that lets CANN copy its strided inputs asks this. The copies are made in Python. */
void NnopbaseGetUnContiguousTensors(Text *call, const TensorList **to_copy) {
    put(call, "[\"copies inputs\",0,null],");
    *to_copy = NULL;
}

int NnopbaseGetUnContExecutor(Text *call, void **copier, size_t *workspace_size) {
    *copier = NULL;
    *workspace_size = 0;
    return SUCCESS;
}

int NnopbaseRunForWorkspace(Text *call, uint64_t *workspace_size) {
    *workspace_size = 0;
    put_closer(call, "]");
    int status = launch(call, ACLNN_FAILURE);
    if (status != SUCCESS) {
        free(call);
    }
    return status;
}

int NnopbaseRunWithWorkspace(Text *call) {
    free(call);
    return SUCCESS;
}

/* NnopbaseOpLogE. Any other failure that it reports is ours, and has its message already. */
void log_error(int status, const char *text) __asm__("_Z14NnopbaseOpLogEiPKc");
void log_error(int status, const char *text) {
    if (status == NULL_ARGUMENT) {
        fail(status, "EZ1001: %s", text);
    }
}

/* Bookkeeping for CANN's caches and its profiler. */
#define NO_OP(name) \
    long Nnopbase##name(void) { return SUCCESS; }
NO_OP(AddSupportList)
NO_OP(AddTilingId)
NO_OP(CreateExecutorSpace)
NO_OP(GetApiFunc)
NO_OP(MsprofSysTime)
NO_OP(ReportApiInfo)
NO_OP(SetRef)
NO_OP(SetUnContExecutor)

/* A package's library loads only if all that it names is there. These fail the call by name. */
#define LACKING(name)                                          \
    int Nnopbase##name(Text *call) {                           \
        put(call, "[\"lacking\",0,\"Nnopbase" #name "\"],");   \
        return SUCCESS;                                        \
    }
LACKING(AddBoolArrayInput)
LACKING(AddDynamicInput)
LACKING(AddDynamicOutput)
LACKING(AddFloatArrayInput)
LACKING(AddIntArrayInput)
LACKING(AddOutputShapeDependTensor)
LACKING(AddScalarInput)
LACKING(AddScalarListInput)
LACKING(SetHcomGroup)
LACKING(SetMc2)
