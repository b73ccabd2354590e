// The vector cores. Each block of a launch is a coroutine, which runs until it ends or has to wait
// for another. So a launch always takes the same course.
#pragma once

#include <signal.h>
#include <ucontext.h>

#include "problems.h"

namespace gradfuzz {

// The figures of a 910B3. Its local memory is the Unified Buffer, or UB.
constexpr int CORES = 40;
constexpr uint32_t UB_BYTES = 196608;
constexpr uint32_t BLOCK_BYTES = 32;
constexpr uint32_t REPEAT_BYTES = 256;

constexpr uint64_t round_up(uint64_t value, uint64_t unit) {
    return (value + unit - 1) / unit * unit;
}

// A part of the UB that InitBuffer gave out.
struct Buffer {
    uint32_t start;
    uint32_t bytes;
    const void *queue;
    bool is_taken;
};

// Combines what a copy brings with what global memory holds.
struct Atomic {
    void (*combine)(uint8_t *destination, const uint8_t *source, uint64_t bytes) = nullptr;
    // Whether these values would leave any memory as it is. Null if none would.
    bool (*does_nothing)(const uint8_t *source, uint64_t bytes) = nullptr;
};

struct Registers {
    static constexpr int MAX_BUFFERS = 512;
    static constexpr int EVENT_KINDS = 32;

    // Which lanes of a repeat are computed or, if `mask_is_count`, how many elements in all.
    unsigned __int128 mask = ~(unsigned __int128)0;
    bool mask_is_count = false;
    Atomic atomic;
    void *pipe = nullptr;

    uint32_t allocated_bytes = 0;
    int buffer_count = 0;
    Buffer buffers[MAX_BUFFERS];

    struct Event {
        uint64_t taken_ids = 0;
        int64_t unmet_waits = 0;
        Position last_wait;
    } events[EVENT_KINDS];

    int barriers_reached = 0;
    int reads_since_write = 0;
};

struct Core {
    static constexpr uint32_t STACK_BYTES = 1 << 20;
    // The top of the stack, where a kernel's variables lie. A card has less than this.
    static constexpr uint32_t VARIABLE_BYTES = 1 << 16;

    Registers registers;
    bool has_ended;
    ucontext_t context;
    alignas(16) uint8_t ub[UB_BYTES];
    uint8_t shadow[UB_BYTES];  // see doubts.h
    alignas(16) uint8_t stack[STACK_BYTES];
};

// One pass over all the blocks of a launch.
struct Run {
    const Launch *launch;
    void (*kernel)();
    int64_t steps_left;
    uint8_t unset_variables;  // the value of each of their bytes
    Core *cores[CORES];  // by block, modulo CORES; null once a block has ended
    int barriers_at_end[CORES];
    ucontext_t scheduler;
    bool has_stopped;
    Problem reason;  // why it stopped
};
inline Run run;
inline Core *core;  // the one that is running

// Ends the run from inside the kernel, whose stack is abandoned.
[[noreturn]] __attribute__((format(printf, 3, 4))) inline void
stop(Severity severity, const char *kind, const char *format, ...) {
    va_list values;
    va_start(values, format);
    run.reason = describe(severity, kind, format, values);
    va_end(values);
    run.has_stopped = true;
    setcontext(&run.scheduler);
    abort();
}

// Counts work against the budget. A count, unlike a timer, ends a kernel at the same place each time.
inline void spend(int64_t steps) {
    run.steps_left -= steps;
    if (run.steps_left < 0)
        stop(FAULT, kinds::NEVER_ENDS, "the kernel is still running after far more work than its tensors could need");
}

// The first thing that an API function does.
__attribute__((noinline)) inline void enter(Site site, const char *api = __builtin_FUNCTION()) {
    now.site = site;
    now.api = api;
    spend(4);
}

inline void let_others_run() {
    Position position = now;
    swapcontext(&core->context, &run.scheduler);
    now = position;
}

inline int barriers_reached_by(int block) {
    Core *other = run.cores[block];
    return other ? other->registers.barriers_reached : run.barriers_at_end[block];
}

inline void wait_for_all_cores() {
    int blocks = run.launch->blocks;
    if (blocks > CORES)
        stop(FAULT, kinds::NEVER_ENDS, "%s waits for %d blocks, but only %d can run at once", api_name(), blocks, CORES);
    int barrier = ++core->registers.barriers_reached;
    let_others_run();  // From here on, every block has started.
    for (int block = 0; block < blocks; block++) {
        while (barriers_reached_by(block) < barrier) {
            if (!run.cores[block])
                stop(FAULT, kinds::NEVER_ENDS, "%s waits for core %d, which has ended without it", api_name(), block);
            let_others_run();
        }
    }
}

inline void run_block() {
    run.kernel();
    // Pipes run ahead of each other, so a flag may be set after the line that waits for it.
    for (const Registers::Event &event : core->registers.events) {
        if (event.unmet_waits > 0) {
            now = event.last_wait;
            stop(FAULT, kinds::NEVER_ENDS, "WaitFlag waits for a flag that is never set");
        }
    }
    core->has_ended = true;
}

// Turns the signals of a crash into a fault, for as long as it lives.
class CrashGuard {
public:
    CrashGuard() {
        stack_t ours{};
        ours.ss_sp = stack;
        ours.ss_size = sizeof stack;
        sigaltstack(&ours, &their_stack);
        struct sigaction action {};
        action.sa_handler = on_signal;
        action.sa_flags = SA_ONSTACK;
        for (int i = 0; i < COUNT; i++) sigaction(SIGNALS[i], &action, &theirs[i]);
    }

    ~CrashGuard() {
        for (int i = 0; i < COUNT; i++) sigaction(SIGNALS[i], &theirs[i], nullptr);
        sigaltstack(&their_stack, nullptr);
    }

private:
    static constexpr int COUNT = 3;
    static constexpr int SIGNALS[COUNT] = {SIGSEGV, SIGBUS, SIGFPE};
    static inline uint8_t stack[1 << 16];
    struct sigaction theirs[COUNT];
    stack_t their_stack;

    static void on_signal(int number) {
        const char *deed = number == SIGFPE ? "divides an integer by zero" : "uses a bad pointer";
        stop(FAULT, kinds::CRASHES, "the kernel %s, on this line or after it", deed);
    }
};

// Most blocks never wait, so one core's memory serves them all in turn.
class CorePool {
public:
    ~CorePool() {
        for (int i = 0; i < made; i++) free(all[i]);
    }

    Core *take() {
        Core *taken = idle_count ? idle[--idle_count] : (all[made++] = (Core *)malloc(sizeof(Core)));
        taken->registers = Registers();
        taken->has_ended = false;
        memset(taken->shadow, 0, UB_BYTES);
        memset(taken->stack + Core::STACK_BYTES - Core::VARIABLE_BYTES, run.unset_variables, Core::VARIABLE_BYTES);
        getcontext(&taken->context);
        taken->context.uc_stack.ss_sp = taken->stack;
        taken->context.uc_stack.ss_size = Core::STACK_BYTES;
        taken->context.uc_link = &run.scheduler;
        makecontext(&taken->context, run_block, 0);
        return taken;
    }

    void give_back(Core *ended) { idle[idle_count++] = ended; }

private:
    Core *all[CORES];
    Core *idle[CORES];
    int made = 0;
    int idle_count = 0;
};

// Gives blocks `first` to `end` their turns, until all have ended or the run has stopped.
inline void run_together(int first, int end, CorePool &pool) {
    int running = end - first;
    for (bool is_first_turn = true; running; is_first_turn = false) {
        for (int block = first; block < end; block++) {
            Core *&seat = run.cores[block % CORES];
            if (is_first_turn) seat = pool.take();
            if (!seat) continue;
            core = seat;
            now.core = block;
            swapcontext(&run.scheduler, &core->context);
            if (run.has_stopped) return;
            if (!core->has_ended) continue;
            run.barriers_at_end[block % CORES] = core->registers.barriers_reached;
            pool.give_back(core);
            seat = nullptr;
            running--;
        }
    }
}

inline void run_blocks(const Launch &launch, void (*kernel)(), int64_t steps, uint8_t unset_variables) {
    run = Run{&launch, kernel, steps, unset_variables};
    now = Position();
    CorePool pool;
    CrashGuard guard;
    int blocks = launch.blocks;
    for (int first = 0; first < blocks && !run.has_stopped; first += CORES)
        run_together(first, first + CORES < blocks ? first + CORES : blocks, pool);
}

}  // namespace gradfuzz
