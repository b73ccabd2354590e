/* Identity, devices, streams and events. All work is synchronous, so handles hold no state.
 * None of this enters Python: it can run under torch_npu's locks and during shutdown. */
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "shim.h"

#define CANN_VERSION "8.5.0"

enum { NO_DEVICE = -1, EVENT_COMPLETE = 1, OPTION_COUNT = 16, JIT_COMPILE_OPTION = 10 };

static char chip_name[64];
static int device_count;
static const char *jit_default;
static _Thread_local int current_device = NO_DEVICE;
/* One bit for each device that any thread has selected. */
static atomic_uint devices_in_use;
static atomic_uintptr_t handles_issued;
static _Atomic int64_t options[OPTION_COUNT];

void gradfuzz_set_hardware(const char *chip, int devices, int jit_by_default) {
    snprintf(chip_name, sizeof chip_name, "%s", chip);
    device_count = devices;
    jit_default = jit_by_default ? "enable" : "disable";
}

const char *aclrtGetSocName(void) {
    return chip_name;
}

/* The output struct begins with the version string. */
int aclsysGetCANNVersion(int package, char *version) {
    strcpy(version, CANN_VERSION);
    return SUCCESS;
}

/* The wheel asks CANN for one compile option: whether JIT is on by default. */
size_t aclGetCompileoptSize(int option) {
    return option == JIT_COMPILE_OPTION ? strlen(jit_default) + 1 : 0;
}

int aclGetCompileopt(int option, char *value, size_t size) {
    if (option != JIT_COMPILE_OPTION) {
        return not_emulated(RUNTIME_FAILURE, "aclGetCompileopt");
    }
    snprintf(value, size, "%s", jit_default);
    return SUCCESS;
}

int aclrtGetDeviceCount(uint32_t *count) {
    *count = device_count;
    return SUCCESS;
}

int aclrtSetDevice(int32_t device) {
    if (device < 0 || device >= device_count) {
        return fail(INVALID_DEVICE, "device %d does not exist: %d are emulated", device,
                    device_count);
    }
    current_device = device;
    atomic_fetch_or(&devices_in_use, 1u << device);
    return SUCCESS;
}

int aclrtGetDevice(int32_t *device) {
    if (current_device == NO_DEVICE) {
        return NO_CONTEXT;
    }
    *device = current_device;
    return SUCCESS;
}

/* Each device has one context: its index plus one, so that none is null. */
int aclrtGetCurrentContext(uintptr_t *context) {
    if (current_device == NO_DEVICE) {
        return NO_CONTEXT;
    }
    *context = current_device + 1;
    return SUCCESS;
}

int aclrtSetCurrentContext(uintptr_t context) {
    return aclrtSetDevice((int32_t)context - 1);
}

/* The wheel asks this under TORCH_NPU_USE_COMPATIBLE_IMPL=1, and passes no flags. */
int aclrtGetPrimaryCtxState(int32_t device, uint32_t *flags, int32_t *active) {
    *active = device >= 0 && device < device_count && (devices_in_use >> device & 1);
    return SUCCESS;
}

int aclrtDeviceCanAccessPeer(int32_t *can_access, int32_t device, int32_t peer) {
    *can_access = 1;
    return SUCCESS;
}

static int issue_handle(uintptr_t *handle) {
    *handle = (atomic_fetch_add(&handles_issued, 1) + 1) * sizeof(void *);
    return SUCCESS;
}

int aclrtCreateStream(uintptr_t *stream) {
    return issue_handle(stream);
}

int aclrtCreateStreamWithConfig(uintptr_t *stream, uint32_t priority, uint32_t flags) {
    return issue_handle(stream);
}

int aclrtCreateEventWithFlag(uintptr_t *event, uint32_t flags) {
    return issue_handle(event);
}

int aclrtCreateEventExWithFlag(uintptr_t *event, uint32_t flags) {
    return issue_handle(event);
}

int aclrtQueryEventStatus(uintptr_t event, int *status) {
    *status = EVENT_COMPLETE;
    return SUCCESS;
}

int aclrtSetSysParamOpt(unsigned option, int64_t value) {
    if (option >= OPTION_COUNT) {
        return fail(INVALID_PARAMETER, "unknown system option %u", option);
    }
    options[option] = value;
    return SUCCESS;
}

int aclrtGetSysParamOpt(unsigned option, int64_t *value) {
    if (option >= OPTION_COUNT) {
        return fail(INVALID_PARAMETER, "unknown system option %u", option);
    }
    *value = options[option];
    return SUCCESS;
}
