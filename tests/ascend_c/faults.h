// Kernels that each go wrong in one way. A `// blame:` comment marks the line that must be named.

void write_past_tensor(Memory &m) {
    DataCopy(m.a, m.x, 16);
    DataCopy(m.out[GetBlockIdx() * 120], m.a, 16);  // blame: write_past_tensor
}

void write_before_tensor(Memory &m) {
    m.out.SetValue(-1, 1.0f);  // blame: write_before_tensor
}

void misalign(Memory &m) {
    DataCopy(m.a, m.x, 16);
    Muls(m.b, m.a[GetBlockIdx() * 3], 2.0f, 8);  // blame: misalign
}

void allocate_past_ub(Memory &m) {
    TBuf<> fits, more;
    m.pipe.InitBuffer(fits, 196608 - 3 * 512);
    if (GetBlockIdx() == 1) m.pipe.InitBuffer(more, 1);  // blame: allocate_past_ub
}

void run_off_ub(Memory &m) {
    Duplicate(m.c, 0.0f, 50000);  // blame: run_off_ub
}

void spill_into_next_buffer(Memory &m) {
    DataCopy(m.b, m.x, 8);
    Duplicate(m.a, 5.0f, 129);  // blame: spill_into_next_buffer
    DataCopy(m.out, m.b, 8);
}

void take_from_empty_queue(Memory &m) {
    TQue<TPosition::VECIN, 1> queue;
    m.pipe.InitBuffer(queue, 1, 32);
    queue.DeQue<float>();  // blame: take_from_empty_queue
}

void never_free(Memory &m) {
    TQue<TPosition::VECIN, 2> queue;
    m.pipe.InitBuffer(queue, 2, 32);
    for (int turn = 0; turn < 3; turn++)
        queue.AllocTensor<float>();  // blame: never_free
}

void overfill_queue(Memory &m) {
    TQue<TPosition::VECIN, 1> queue;
    m.pipe.InitBuffer(queue, 2, 32);
    queue.EnQue(queue.AllocTensor<float>());
    queue.EnQue(queue.AllocTensor<float>());
    queue.DeQue<float>();  // blame: overfill_queue
}

void clear_by_multiplying(Memory &m) {
    Adds(m.c, m.c, 1.0f, 8);  // This one reaches no output.
    Muls(m.a, m.a, 0.0f, 8);  // blame: clear_by_multiplying
    DataCopy(m.out, m.a, 8);
}

void branch_on_unwritten(Memory &m) {
    bool is_large = m.a(0) > 1;  // blame: branch_on_unwritten
    m.out.SetValue(0, is_large);
}

void add_into_fresh_workspace(Memory &m) {
    DataCopy(m.a, m.x, 8);
    SetAtomicAdd<float>();
    DataCopy(m.workspace, m.a, 8);  // blame: add_into_fresh_workspace
    m.out.SetValue(0, m.workspace.GetValue(0));
}

void sum_past_tensor(Memory &m) {
    DataCopy(m.a, m.x[124], 8);  // blame: sum_past_tensor
    ReduceSum(m.b, m.a, m.c, 8);
    m.out.SetValue(0, m.b.GetValue(0));
}

void spin_without_calls(Memory &m) {
    uint32_t left = GetBlockIdx();
    while (left != 0) left -= 2;  // blame: spin_without_calls
}

void count_with_narrow_integer(Memory &m) {
    for (uint8_t i = 0; i < 300; i++) {}  // blame: count_with_narrow_integer
}

void skip_barrier(Memory &m) {
    if (GetBlockIdx() == 1) SyncAll();  // blame: skip_barrier
}

void wait_for_unset_flag(Memory &m) {
    SetFlag<HardEvent::V_S>(0);
    WaitFlag<HardEvent::S_V>(0);  // blame: wait_for_unset_flag
}

void follow_stray_pointer(Memory &m) {
    m.x.GetValue(0);  // blame: follow_stray_pointer
    m.out.GetPhyAddr()[1 << 20] = 1;
}

void index_by_unwritten(Memory &m) {
    int32_t index = m.a.ReinterpretCast<int32_t>().GetValue(0);  // blame: index_by_unwritten
    m.out.SetValue(index, 1.0f);
}

void add_past_tensor(Memory &m) {
    DataCopy(m.a, m.x, 8);
    SetAtomicAdd<float>();
    DataCopy(m.out[124], m.a, 8);  // blame: add_past_tensor
}

// As in real kernels, the object lies in the frame of the entry, which no call has used before.
[[gnu::always_inline]] inline
void add_to_unset_member(Memory &m) {
    struct Kernel {
        Kernel() {}
        TBuf<> buffer;
        float sum;
    } kernel;
    m.pipe.InitBuffer(kernel.buffer, 32);
    kernel.sum += m.x.GetValue(1);
    m.out.SetValue(0, kernel.sum);
}
