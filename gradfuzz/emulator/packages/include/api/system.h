// What a core knows of its launch, and how pipes and cores wait for each other.
//
// Every instruction is over before the next begins, so a missing flag or barrier goes unseen.
#pragma once

#include "tensors.h"

#define TILING_KEY_IS(key) (::gradfuzz::run.launch->tiling_key == uint64_t(key))
#define KERNEL_TASK_TYPE_DEFAULT(type)
#define KERNEL_TASK_TYPE(key, type)

enum pipe_t { PIPE_S, PIPE_V, PIPE_M, PIPE_MTE1, PIPE_MTE2, PIPE_MTE3, PIPE_ALL, PIPE_FIX };
enum event_t : int { EVENT_ID0, EVENT_ID1, EVENT_ID2, EVENT_ID3, EVENT_ID4, EVENT_ID5, EVENT_ID6, EVENT_ID7 };

inline void pipe_barrier(pipe_t) {}
inline void set_flag(pipe_t, pipe_t, event_t) {}
inline void wait_flag(pipe_t, pipe_t, event_t) {}

namespace gradfuzz::api {

inline int64_t GetBlockIdx() { return now.core; }
inline int64_t GetBlockNum() { return run.launch->blocks; }
inline int64_t GetSubBlockIdx() { return 0; }
inline int64_t GetTaskRation() { return 1; }
constexpr int16_t GetDataBlockSizeInBytes() { return BLOCK_BYTES; }

inline GM_ADDR GetUserWorkspace(GM_ADDR) { return regions.workspace->data; }
inline void SetSysWorkspace(GM_ADDR) {}

// Kernels only ask whether there is one. Its bytes are CANN's, so any access is outside the workspace.
inline GM_ADDR GetSysWorkSpacePtr() { return regions.workspace->data - SYSTEM_WORKSPACE_BYTES; }

enum class HardEvent : uint8_t {
    MTE2_V, V_MTE2, MTE3_V, V_MTE3, MTE2_MTE3, MTE3_MTE2, V_V,
    S_V, V_S, S_MTE2, MTE2_S, S_MTE3, MTE3_S,
};
using TEventID = int8_t;

template <HardEvent event> void SetFlag(int32_t) { core->registers.events[int(event)].unmet_waits--; }

template <HardEvent event> void WaitFlag(int32_t, Site site = Site()) {
    enter(site);
    Registers::Event &state = core->registers.events[int(event)];
    if (++state.unmet_waits > 0) state.last_wait = now;
}

template <pipe_t pipe> void PipeBarrier() {}

template <bool isAIVOnly = true> void SyncAll(Site site = Site()) {
    enter(site);
    wait_for_all_cores();
}

enum class CacheLine { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE };
enum class DcciDst { CACHELINE_ALL, CACHELINE_UB, CACHELINE_OUT, CACHELINE_ATOMIC };

template <class T, CacheLine line, DcciDst dst = DcciDst::CACHELINE_ALL>
void DataCacheCleanAndInvalid(const GlobalTensor<T> &) {}

enum class MaskMode { NORMAL, COUNTER };

inline void SetMaskCount() { core->registers.mask_is_count = true; }
inline void SetMaskNorm() { core->registers.mask_is_count = false; }
inline void ResetMask() { core->registers.mask = ~Bits(0); }

template <class T, MaskMode mode = MaskMode::NORMAL> void SetVectorMask(uint64_t high, uint64_t low) {
    core->registers.mask = Bits(high) << 64 | low;
}

template <class T, MaskMode mode = MaskMode::NORMAL> void SetVectorMask(int32_t count) {
    core->registers.mask = mode == MaskMode::COUNTER ? Bits(count) : lowest_bits(count);
}

}  // namespace gradfuzz::api
