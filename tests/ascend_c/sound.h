// Kernels that are right. test_kernel_api.py has what each must compute.

void double_through_queues(Memory &m) {
    TQue<TPosition::VECIN, 2> queue;
    m.pipe.InitBuffer(queue, 2, 64);
    for (int start = 64 * GetBlockIdx(); start < 64 * (GetBlockIdx() + 1); start += 16) {
        LocalTensor<float> tile = queue.AllocTensor<float>();
        DataCopy(tile, m.x[start], 16);
        queue.EnQue(tile);
        tile = queue.DeQue<float>();
        tile = tile + tile;
        DataCopy(m.out[start], tile, 16);
        queue.FreeTensor(tile);
    }
}

void drop_what_is_doubtful(Memory &m) {
    DataCopy(m.a, m.x[120], 16);
    Muls(m.b, m.a, 2.0f, 136);
    DataCopy(m.out, m.b, 8);
}

void round_count_down(Memory &m) {
    DataCopy(m.a, m.x, 16);
    DataCopy(m.out, m.a, 15);
}

void pad_rows(Memory &m) {
    DataCopyPad(m.a, m.x[1], {2, 12, 4, 0, 0}, {false, 0, 0, 0});
    DataCopyPad(m.a[16], m.x[1], {1, 12, 0, 0, 0}, {true, 1, 1, -1});
    DataCopy(m.out, m.a, 24);
}

void unpad_rows(Memory &m) {
    DataCopy(m.a, m.x, 128);
    DataCopyPad(m.out, m.a, DataCopyExtParams{2, 12, 1, 4, 0});
}

void stride_and_mask(Memory &m) {
    DataCopy(m.a, m.x, 128);
    Duplicate(m.b, -1.0f, 128);
    uint64_t lanes[] = {0b1'0000'0101, 0};
    Add(m.b, m.a, m.a, lanes, 2, {1, 2, 0, 2, 1, 0});
    DataCopy(m.out, m.b, 32);
}

void count_by_mask(Memory &m) {
    DataCopy(m.a, m.x, 128);
    SetMaskCount();
    SetVectorMask<float, MaskMode::COUNTER>(70);
    Adds<float, false>(m.a, m.a, 1.0f, MASK_PLACEHOLDER, 1, {});
    DataCopy(m.out, m.a, 128);
}

void compare_and_select(Memory &m) {
    DataCopy(m.a, m.x, 128);
    LocalTensor<uint8_t> bits = m.c.ReinterpretCast<uint8_t>();
    CompareScalar(bits, m.a, 70.0f, CMPMODE::LT, 128);
    Select(m.b, bits, m.a, -1.0f, SELMODE::VSEL_TENSOR_SCALAR_MODE, 128);
    DataCopy(m.out, m.b, 128);
}

void gather(Memory &m) {
    DataCopy(m.a, m.x, 128);
    uint64_t kept;
    GatherMask(m.b, m.a, 4, false, 0, {1, 2, 8, 0}, kept);
    ArithProgression(m.c.ReinterpretCast<int32_t>(), 4 * (kept - 1), -4, kept);
    Gather(m.a, m.b, m.c.ReinterpretCast<uint32_t>(), 0, kept);
    DataCopy(m.out, m.a, kept);
}

void round_in_each_mode(Memory &m) {
    float values[] = {-2.5f, -0.5f, 1.5f, 2.5f, 2.75f, 1e20f, -1e20f, __builtin_nanf("")};
    for (int i = 0; i < 8; i++) m.a.SetValue(i, values[i]);
    LocalTensor<int32_t> whole = m.b.ReinterpretCast<int32_t>();
    for (int mode = 1; mode <= 5; mode++) {
        Cast(whole, m.a, RoundMode(mode), 8);
        Cast(m.c, whole, RoundMode::CAST_NONE, 8);
        DataCopy(m.out[8 * (mode - 1)], m.c, 8);
    }
}

void round_to_halves(Memory &m) {
    DataCopy(m.a, m.x, 8);
    Adds(m.a, m.a, 2048.0f, 8);
    LocalTensor<half> halves = m.b.ReinterpretCast<half>();
    for (int mode = 1; mode <= 4; mode++) {
        Cast(halves, m.a, RoundMode(mode), 8);
        Cast(m.c, halves, RoundMode::CAST_NONE, 8);
        DataCopy(m.out[8 * (mode - 1)], m.c, 8);
    }
}

void reduce(Memory &m) {
    DataCopy(m.a, m.x, 128);
    WholeReduceSum(m.b, m.a, 3, 2, 1, 1, 8);
    BlockReduceMax(m.b[2], m.a, 1, 16, 1, 1, 8);
    ReduceMax(m.c, m.a, m.c, 100, true);
    m.b.SetValue(4, m.c.ReinterpretCast<int32_t>().GetValue(1));
    uint32_t shape[] = {2, 5};
    ReduceSum<float, Pattern::Reduce::RA>(m.b[8], m.a, shape, true);
    DataCopyPad(m.out, m.b, DataCopyParams{2, 20, 0, 0});
}

void broadcast(Memory &m) {
    DataCopy(m.a, m.x, 8);
    uint32_t wide[] = {2, 4}, narrow[] = {2, 1};
    BroadCast<float, 2, 1>(m.b, m.a, wide, narrow);
    Brcb(m.b[8], m.a, 1, {1, 8});
    DataCopy(m.out, m.b, 72);
}

void sort(Memory &m) {
    DataCopy(m.a, m.x, 32);
    CreateVecIndex(m.b.ReinterpretCast<int32_t>(), 100, 32);
    Sort32(m.c, m.a, m.b.ReinterpretCast<uint32_t>(), 1);
    Extract(m.a, m.b.ReinterpretCast<uint32_t>(), m.c, 1);
    Cast(m.a[32], m.b.ReinterpretCast<int32_t>(), RoundMode::CAST_NONE, 32);
    DataCopy(m.out, m.a, 64);
}

void add_without_barrier(Memory &m) {
    DataCopy(m.a, m.x, 8);
    SetAtomicAdd<float>();
    DataCopy(m.out, m.a, 8);
}

// Core 0 runs first, so it has to wait for the last.
void add_after_barrier(Memory &m) {
    if (GetBlockIdx() == GetBlockNum() - 1) InitGlobalMemory(m.out, 8, 100);
    SyncAll();
    add_without_barrier(m);
}

void poll_for_another_core(Memory &m) {
    if (GetBlockIdx() == 1) return m.out.SetValue(0, 7);
    while (m.out.GetValue(0) != 7) {}
    m.out.SetValue(1, 8);
}

void add_zeros_past_tensor(Memory &m) {
    DataCopyPad(m.a, m.x[1], {1, 12, 0, 0, 0}, {true, 0, 5, -0.0f});
    SetAtomicAdd<float>();
    DataCopy(m.out[125], m.a, 8);
}
