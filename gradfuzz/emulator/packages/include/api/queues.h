// The pipe that shares out the UB, and the queues and plain buffers that it fills.
#pragma once

#include "system.h"

namespace gradfuzz {

class Queue {
public:
    explicit Queue(int depth) : depth(depth < 1 ? 1 : depth > MAX_DEPTH ? MAX_DEPTH : depth) {}

    __attribute__((noinline)) void allocate(int count, uint32_t bytes) {
        constexpr int BUFFERS_ON_A_CARD = 64;
        Registers &registers = core->registers;
        uint64_t rounded = round_up(bytes, BLOCK_BYTES);
        uint64_t total = registers.allocated_bytes + count * rounded;
        if (total > UB_BYTES)
            stop(FAULT, kinds::OVERFLOWS_LOCAL, "%s brings the local buffers to %lu bytes, but the UB has %u",
                 api_name(), total, UB_BYTES);
        if (registers.buffer_count + count > Registers::MAX_BUFFERS)
            stop(FAULT, kinds::BREAKS_LIMIT, "%s makes far more than %d buffers", api_name(), BUFFERS_ON_A_CARD);
        if (registers.buffer_count + count > BUFFERS_ON_A_CARD)
            warn(kinds::BREAKS_LIMIT, "%s makes more than %d buffers", api_name(), BUFFERS_ON_A_CARD);
        buffers = registers.buffers + registers.buffer_count;
        buffer_count = count;
        next_buffer = head = length = 0;
        for (int i = 0; i < count; i++) {
            buffers[i] = Buffer{registers.allocated_bytes, uint32_t(rounded), this, false};
            registers.allocated_bytes += rounded;
        }
        registers.buffer_count += count;
    }

protected:
    Buffer *buffers = nullptr;
    int buffer_count = 0;
    int length = 0;
    int depth;

    __attribute__((noinline)) Buffer *take() {
        for (int tried = 0; tried < buffer_count; tried++) {
            Buffer *buffer = buffers + next_buffer;
            next_buffer = (next_buffer + 1) % buffer_count;
            if (buffer->is_taken) continue;
            buffer->is_taken = true;
            return buffer;
        }
        stop(FAULT, kinds::MISUSES_QUEUE, "%s finds none of the queue's %d buffers free", api_name(), buffer_count);
    }

    // A tensor knows its buffer, so on a card too it can be freed through the wrong queue.
    __attribute__((noinline)) void release(Buffer *buffer) {
        check_ours(buffer);
        if (!buffer->is_taken) warn(kinds::MISUSES_QUEUE, "%s is given a tensor that is free already", api_name());
        buffer->is_taken = false;
    }

    __attribute__((noinline)) void push(Buffer *buffer) {
        check_ours(buffer);
        if (length >= depth)
            warn(kinds::MISUSES_QUEUE, "%s overfills a queue of depth %d", api_name(), depth);
        Buffer *&slot = waiting[(head + length) % depth];
        has_lost_tensor |= length >= depth && slot != buffer;
        slot = buffer;
        length++;
    }

    __attribute__((noinline)) Buffer *pop() {
        if (!length) stop(FAULT, kinds::MISUSES_QUEUE, "%s finds the queue empty", api_name());
        if (has_lost_tensor)
            stop(FAULT, kinds::MISUSES_QUEUE, "%s asks for a tensor that was lost when this queue of depth %d was overfilled",
                 api_name(), depth);
        Buffer *buffer = waiting[head];
        head = (head + 1) % depth;
        length--;
        return buffer;
    }

    template <class T> static api::LocalTensor<T> tensor_in(Buffer *buffer) {
        if (!buffer) return {};
        return {Local{buffer, buffer->start}, buffer->bytes};
    }

private:
    static constexpr int MAX_DEPTH = 64;

    Buffer *waiting[MAX_DEPTH];
    int head = 0;
    int next_buffer = 0;
    bool has_lost_tensor = false;

    void check_ours(const Buffer *buffer) const {
        if (!buffer) stop(FAULT, kinds::MISUSES_QUEUE, "%s is given a tensor that has no buffer", api_name());
        if (buffer->queue != this) warn(kinds::MISUSES_QUEUE, "%s is given another queue's tensor", api_name());
    }
};

}  // namespace gradfuzz

namespace gradfuzz::api {

// The positions of cube cores are left out.
enum class TPosition { GM, VECIN, VECOUT, VECCALC, LCM = VECCALC };
using QuePosition = TPosition;

template <TPosition source, TPosition destination, int32_t queue_depth, auto mask = 0>
class TQueBind : public Queue {
public:
    TQueBind() : Queue(queue_depth) {}

    template <class T> LocalTensor<T> AllocTensor(Site site = Site()) {
        enter(site);
        return tensor_in<T>(take());
    }

    template <class T> void FreeTensor(const LocalTensor<T> &tensor, Site site = Site()) {
        enter(site);
        release(tensor.start.buffer);
    }

    template <class T> bool EnQue(const LocalTensor<T> &tensor, Site site = Site()) {
        enter(site);
        push(tensor.start.buffer);
        return true;
    }

    template <class T> LocalTensor<T> DeQue(Site site = Site()) {
        enter(site);
        return tensor_in<T>(pop());
    }

    void DeQue(Site site = Site()) { DeQue<uint8_t>(site); }

    // These two name the pipes to wait for, which makes no difference here.
    template <TPosition from, TPosition to, class T> bool EnQue(const LocalTensor<T> &tensor, Site site = Site()) {
        return EnQue(tensor, site);
    }

    template <TPosition from, TPosition to, class T> LocalTensor<T> DeQue(Site site = Site()) { return DeQue<T>(site); }

    bool HasTensorInQue() const { return length > 0; }
    bool VacantInQue() const { return length < depth; }
    int32_t GetTensorCountInQue() const { return length; }
    void FreeAllEvent() {}
};

template <TPosition position, int32_t queue_depth, auto mask = 0>
class TQue : public TQueBind<position, position, queue_depth, mask> {};

template <TPosition position = TPosition::LCM> class TBuf : public TQueBind<position, position, 0> {
public:
    template <class T> LocalTensor<T> Get() { return this->template tensor_in<T>(this->buffers); }

    template <class T> LocalTensor<T> Get(uint32_t size) { return GetWithOffset<T>(size, 0); }

    template <class T> LocalTensor<T> GetWithOffset(uint32_t size, uint32_t offset_bytes) {
        return {Get<T>().start + offset_bytes, uint32_t(size * sizeof(T))};
    }

    // A plain buffer is never used up, whatever a kernel calls on it.
    template <class T> LocalTensor<T> AllocTensor() { return Get<T>(); }
    template <class T> LocalTensor<T> DeQue() { return Get<T>(); }
    template <class T> void EnQue(const LocalTensor<T> &) {}
    template <class T> void FreeTensor(const LocalTensor<T> &) {}
};

class TPipe {
public:
    TPipe() { Init(); }

    void Init() {
        core->registers.pipe = this;
        Reset();
    }

    void Reset() {
        core->registers.allocated_bytes = 0;
        core->registers.buffer_count = 0;
    }

    void Destroy() {}

    bool InitBuffer(Queue &queue, uint8_t count, uint32_t bytes, Site site = Site()) {
        enter(site);
        queue.allocate(count, bytes);
        return true;
    }

    template <TPosition position> bool InitBuffer(TBuf<position> &buffer, uint32_t bytes, Site site = Site()) {
        return InitBuffer(buffer, 1, bytes, site);
    }

    TEventID FetchEventID(HardEvent event) { return trailing_zeros(~Bits(taken_ids(event))); }
    template <HardEvent event> TEventID FetchEventID() { return FetchEventID(event); }

    template <HardEvent event> TEventID AllocEventID(Site site = Site()) {
        enter(site);
        TEventID id = FetchEventID(event);
        if (id > EVENT_ID7) warn(kinds::BREAKS_LIMIT, "AllocEventID finds all 8 ids of its kind taken");
        taken_ids(event) |= uint64_t(1) << id % 64;
        return id;
    }

    template <HardEvent event> void ReleaseEventID(TEventID id) { taken_ids(event) &= ~(uint64_t(1) << id % 64); }

private:
    static uint64_t &taken_ids(HardEvent event) { return core->registers.events[int(event)].taken_ids; }
};

}  // namespace gradfuzz::api

inline gradfuzz::api::TPipe *GetTPipePtr() { return (gradfuzz::api::TPipe *)gradfuzz::core->registers.pipe; }
