/* Device memory: host memory, tracked so that no access can leave its allocation. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "shim.h"

enum { ALIGNMENT = 512 };
enum { HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2, DEVICE_TO_DEVICE = 3 };

typedef struct Allocation {
    char *start;
    size_t size;
    struct Allocation *next;
} Allocation;

/* A list is enough: torch_npu's caching allocator asks for few, large blocks. */
static Allocation *allocations;
static size_t bytes_allocated;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static size_t total_memory(void) {
    return (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
}

/* The distance from an address to the end of its allocation; 0 if it is in none. */
size_t bytes_available(const void *address) {
    size_t available = 0;
    pthread_mutex_lock(&lock);
    for (Allocation *block = allocations; block != NULL; block = block->next) {
        uintptr_t offset = (uintptr_t)address - (uintptr_t)block->start;
        if (offset < block->size) {
            available = block->size - offset;
            break;
        }
    }
    pthread_mutex_unlock(&lock);
    return available;
}

int aclrtGetMemInfo(int kind, size_t *unused, size_t *total) {
    *total = total_memory();
    pthread_mutex_lock(&lock);
    *unused = bytes_allocated < *total ? *total - bytes_allocated : 0;
    pthread_mutex_unlock(&lock);
    return SUCCESS;
}

int aclrtMalloc(void **address, size_t size, int policy) {
    size_t unused, total;
    aclrtGetMemInfo(0, &unused, &total);
    if (size > unused || posix_memalign(address, ALIGNMENT, size) != 0) {
        return fail(OUT_OF_MEMORY, "EL0004: failed to allocate %zu bytes (emulated)", size);
    }
    /* All ones is NaN in every float type, which exposes reads of unwritten memory. */
    memset(*address, 0xFF, size);

    Allocation *block = allocate_zeroed(sizeof *block);
    pthread_mutex_lock(&lock);
    *block = (Allocation){.start = *address, .size = size, .next = allocations};
    allocations = block;
    bytes_allocated += size;
    pthread_mutex_unlock(&lock);
    return SUCCESS;
}

int aclrtMallocAlign32(void **address, size_t size, int policy) {
    return aclrtMalloc(address, size, policy);
}

int aclrtFree(void *address) {
    pthread_mutex_lock(&lock);
    Allocation **link = &allocations;
    while (*link != NULL && (*link)->start != address) {
        link = &(*link)->next;
    }
    Allocation *block = *link;
    if (block != NULL) {
        *link = block->next;
        bytes_allocated -= block->size;
    }
    pthread_mutex_unlock(&lock);

    if (block == NULL) {
        return fail(INVALID_PARAMETER,
                    "gradfuzz-emulator: inconsistent call: aclrtFree: not an allocation");
    }
    free(block->start);
    free(block);
    return SUCCESS;
}

int aclrtMallocHost(void **address, size_t size) {
    return posix_memalign(address, ALIGNMENT, size) == 0 ? SUCCESS : OUT_OF_MEMORY;
}

int aclrtFreeHost(void *address) {
    free(address);
    return SUCCESS;
}

static int overrun(const char *name, size_t count) {
    return fail(INVALID_PARAMETER,
                "gradfuzz-emulator: inconsistent call: %s: %zu bytes do not fit the buffer", name,
                count);
}

int aclrtMemcpy(void *target, size_t capacity, const void *source, size_t count, int kind) {
    bool to_device = kind == HOST_TO_DEVICE || kind == DEVICE_TO_DEVICE;
    bool from_device = kind == DEVICE_TO_HOST || kind == DEVICE_TO_DEVICE;
    if (count == 0) {
        return SUCCESS;
    }
    if (target == NULL || source == NULL || count > capacity ||
        (to_device && count > bytes_available(target)) ||
        (from_device && count > bytes_available(source))) {
        return overrun("aclrtMemcpy", count);
    }
    memmove(target, source, count);
    return SUCCESS;
}

int aclrtMemcpyAsync(void *target, size_t capacity, const void *source, size_t count, int kind,
                     void *stream) {
    return aclrtMemcpy(target, capacity, source, count, kind);
}

int aclrtMemset(void *target, size_t capacity, int32_t value, size_t count) {
    if (count > capacity || count > bytes_available(target)) {
        return overrun("aclrtMemset", count);
    }
    if (count > 0) {
        memset(target, value, count);
    }
    return SUCCESS;
}

int aclrtMemsetAsync(void *target, size_t capacity, int32_t value, size_t count, void *stream) {
    return aclrtMemset(target, capacity, value, count);
}
