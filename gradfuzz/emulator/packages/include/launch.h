// Runs an Ascend C kernel on the CPU, and says what it did wrong.
//
// A translation unit includes this file, then the kernel's source, and calls gradfuzz::launch.
// runtime/ has the cores and their memory, and api/ has what kernels call.
#pragma once

#include <utility>

#include "runtime/global_memory.h"

namespace gradfuzz {

// The first is NaN as a float and -1 as an integer. The second is large as either, for the sake of
// comparisons, which treat NaN much like zero.
constexpr uint8_t POISONS[] = {0xFF, 0x4B};

// A launch may take this many steps. A step is a turn of a loop, or an access to 256 bytes.
constexpr int64_t STEPS_FOR_ANY_LAUNCH = 30'000'000;
constexpr int64_t STEPS_PER_BYTE = 1000;

// The kernel's tensors, workspace and tiling data.
inline uint8_t *arguments[Regions::CAPACITY];

class Launcher {
public:
    Launcher(const Launch &launch, void (*kernel)()) : launch(launch), kernel(kernel) {
        warnings.count = 0;
        doubts = Doubts();
        regions.count = 0;
    }

    ~Launcher() {
        for (Region &region : regions) region.unmap();
        for (void *result : results) free(result);
    }

    // Returns whether all went well. If not, `failure` says why.
    bool run_and_check(uint64_t parameter_count) {
        if (parameter_count != launch.tensor_count + 2)
            return give_up("the kernel does not take its op's tensors, a workspace and tiling data");
        if (!place_arguments()) return give_up("there is no room for copies of the kernel's tensors");
        run_once();
        if (run.has_stopped) {
            failure = run.reason;
            return false;
        }
        keep_results();
        bool is_sound = !doubts.any_was_read || survives_poison();
        hand_back_results();
        return is_sound;
    }

    Problem failure{};

private:
    const Launch &launch;
    void (*kernel)();
    int64_t steps = STEPS_FOR_ANY_LAUNCH;
    void *results[Regions::CAPACITY] = {};  // for each region, null if the kernel left it as it was

    bool give_up(const char *reason) {
        failure.severity = GAP;
        strcpy(failure.kind, kinds::NOT_EMULATED);
        strcpy(failure.message, reason);
        return false;
    }

    bool place_arguments() {
        Region *places[Regions::CAPACITY] = {};
        uint64_t count = 0;
        for (; count < launch.tensor_count; count++) {
            const Tensor &tensor = launch.tensors[count];
            if (tensor.address) places[count] = regions.add(tensor.name, tensor.address, tensor.bytes);
            steps += STEPS_PER_BYTE * tensor.bytes;
        }
        bool has_workspace = launch.workspace_bytes > SYSTEM_WORKSPACE_BYTES;
        uint64_t workspace_bytes = has_workspace ? launch.workspace_bytes - SYSTEM_WORKSPACE_BYTES : 0;
        places[count++] = regions.workspace = regions.add("the workspace", nullptr, workspace_bytes);
        if (launch.tiling) places[count] = regions.add("the tiling data", (void *)launch.tiling, launch.tiling_bytes);
        for (Region &region : regions)
            if (!region.map()) return false;
        for (uint64_t i = 0; i <= count; i++) arguments[i] = places[i] ? places[i]->data : nullptr;
        return true;
    }

    void run_once() {
        for (Region &region : regions) region.reset();
        run_blocks(launch, kernel, steps);
    }

    void keep_results() {
        for (int i = 0; i < regions.count; i++) {
            const Region &region = regions.all[i];
            if (region.original && memcmp(region.data, region.original, region.bytes))
                results[i] = memcpy(malloc(region.bytes), region.data, region.bytes);
        }
    }

    void hand_back_results() {
        for (int i = 0; i < regions.count; i++)
            if (results[i]) memcpy(regions.all[i].original, results[i], regions.all[i].bytes);
    }

    // Runs the kernel with poison for one doubt or for all. Returns whether that made a difference,
    // and if so puts it into words.
    bool poison_matters(int poisoned, char *effect, size_t room) {
        doubts.poisoned = poisoned;
        run_once();
        if (run.has_stopped) return snprintf(effect, room, "other values there make it fail: %s", run.reason.message);
        for (int i = 0; i < regions.count; i++) {
            const Region &region = regions.all[i];
            if (region.original && memcmp(region.data, results[i] ? results[i] : region.original, region.bytes))
                return snprintf(effect, room, "%s depends on those bytes", region.name);
        }
        return false;
    }

    bool survives_poison() {
        char effect[256];
        for (uint8_t poison : POISONS) {
            doubts.poison = poison;
            if (!poison_matters(Doubts::ALL, effect, sizeof effect)) continue;
            // If it takes several doubts together, the last of them gets the blame.
            int blamed = 0;
            for (int number = 0; number < warnings.count; number++) {
                if (!doubts.was_read[number]) continue;
                blamed = number;
                if (poison_matters(number, effect, sizeof effect)) break;
            }
            failure = warnings.problems[blamed];
            failure.severity = FAULT;
            size_t length = strlen(failure.message);
            snprintf(failure.message + length, sizeof failure.message - length, ", and %s", effect);
            return false;
        }
        return true;
    }
};

template <class... Parameters> struct Entry {
    static inline void (*kernel)(Parameters...);

    template <size_t... index> static void call_with(std::index_sequence<index...>) {
        kernel((Parameters)arguments[index]...);
    }

    static void call() { call_with(std::index_sequence_for<Parameters...>()); }
};

// Runs every block of `kernel`. Puts up to `room` problems into `problems`, and returns how many.
// A fault or a gap comes first, and there is at most one.
template <class... Parameters>
int launch(void (*kernel)(Parameters...), const Launch &launch, Problem *problems, int room) {
    static_assert(sizeof...(Parameters) <= Regions::CAPACITY);
    Entry<Parameters...>::kernel = kernel;
    Launcher launcher(launch, Entry<Parameters...>::call);
    int count = 0;
    if (!launcher.run_and_check(sizeof...(Parameters))) problems[count++] = launcher.failure;
    for (int number = 0; number < warnings.count && count < room; number++)
        problems[count++] = warnings.problems[number];
    return count;
}

}  // namespace gradfuzz

// This comes last, since it makes every loop after it count its turns.
#include "kernel_operator.h"
