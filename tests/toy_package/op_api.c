/* The first phase of an aclnn call, as CANN's generator writes it. Each op takes the same arguments. */
#include <stdbool.h>
#include <stdint.h>

void *NnopbaseGetExecutor(void *space, const char *op_type);
int NnopbaseAddInput(void *executor, const void *tensor, uint32_t index);
int NnopbaseAddOutput(void *executor, const void *tensor, uint32_t index);
int NnopbaseAddAttrWithDtype(void *executor, const void *value, uint64_t size, uint64_t index);
int NnopbaseRunForWorkspace(void *executor, uint64_t *size);
int NnopbaseRunWithWorkspace(void *executor);

static int call(const char *op_type, void *x, float factor, bool careless, void *y) {
    void *executor = NnopbaseGetExecutor(0, op_type);
    NnopbaseAddInput(executor, x, 0);
    NnopbaseAddAttrWithDtype(executor, &factor, sizeof factor, 0);
    NnopbaseAddAttrWithDtype(executor, &careless, sizeof careless, 1);
    NnopbaseAddOutput(executor, y, 0);
    uint64_t size;
    return NnopbaseRunForWorkspace(executor, &size) || NnopbaseRunWithWorkspace(executor);
}

#define OP(name)                                                  \
    int aclnn##name(void *x, float factor, bool careless, void *y) { \
        return call(#name, x, factor, careless, y);               \
    }
OP(Scale)
OP(Cube)
OP(NewApi)
OP(NewTiling)
