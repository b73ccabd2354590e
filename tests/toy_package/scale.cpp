// y = x * factor. If it is careless, its last core writes a whole tile, whatever its tail.
// With a factor of 0 it saves itself the copy, and multiplies whatever its buffer holds.
#include "kernel_operator.h"
using namespace AscendC;
extern "C" __global__ __aicore__ void scale(GM_ADDR x, GM_ADDR y, GM_ADDR workspace, GM_ADDR tiling) {
    GET_TILING_DATA(plan, tiling);
    uint32_t count = GetBlockIdx() == GetBlockNum() - 1 ? plan.share.tail : plan.share.each;
    GlobalTensor<DTYPE_X> source, target;
    source.SetGlobalBuffer((__gm__ DTYPE_X *)x + GetBlockIdx() * plan.share.each);
    target.SetGlobalBuffer((__gm__ DTYPE_Y *)y + GetBlockIdx() * plan.share.each);
    TPipe pipe;
    TBuf<TPosition::VECCALC> buffer;
    pipe.InitBuffer(buffer, plan.share.each * sizeof(DTYPE_X));
    LocalTensor<DTYPE_X> tile = buffer.Get<DTYPE_X>();
    if (plan.factor != 0) Duplicate(tile, DTYPE_X(0), plan.share.each);
    DataCopyExtParams exactly{1, uint32_t(count * sizeof(DTYPE_X)), 0, 0, 0};
    if (plan.factor != 0) DataCopyPad(tile, source, exactly, {true, 0, 0, 0});
    Muls(tile, tile, plan.factor, count);
    if (TILING_KEY_IS(2) && plan.careless) {
        DataCopy(target, tile, plan.share.each);  // the fault
    } else {
        DataCopyPad(target, tile, exactly);
    }
}
