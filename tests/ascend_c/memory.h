// What every test kernel starts with: its tensors, and three local buffers of 128 floats.
#include "kernel_operator.h"

using namespace AscendC;

struct Memory {
    Memory(GM_ADDR x_address, GM_ADDR out_address, GM_ADDR workspace_address) {
        x.SetGlobalBuffer((__gm__ float *)x_address);
        out.SetGlobalBuffer((__gm__ float *)out_address);
        workspace.SetGlobalBuffer((__gm__ float *)workspace_address);
        for (TBuf<> &buffer : buffers) pipe.InitBuffer(buffer, 512);
        a = buffers[0].Get<float>();
        b = buffers[1].Get<float>();
        c = buffers[2].Get<float>();
    }

    TPipe pipe;
    TBuf<> buffers[3];
    GlobalTensor<float> x, out, workspace;
    LocalTensor<float> a, b, c;
};
