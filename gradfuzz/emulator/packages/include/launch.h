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

    // Returns whether the kernel ran to its end. If not, `failure` says why.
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
        doubt_variables();
        if (!settle_doubts()) return false;
        hand_back_results();
        return true;
    }

    // Puts them into `problems` from place `count` on, and returns the new count.
    int add_problems(Severity severity, Problem *problems, int count, int room) const {
        for (int number = 0; number < warnings.count && count < room; number++) {
            bool is_mere_precaution = number == unset_variables && severity == WARNING;
            if (warnings.problems[number].severity == severity && !is_mere_precaution)
                problems[count++] = warnings.problems[number];
        }
        return count;
    }

    Problem failure{};

private:
    const Launch &launch;
    void (*kernel)();
    int64_t steps = STEPS_FOR_ANY_LAUNCH;
    void *results[Regions::CAPACITY] = {};  // for each region, null if the kernel left it as it was
    int unset_variables = Doubts::NONE;     // the number of the doubt about them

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
        run_blocks(launch, kernel, steps, unset_variables == Doubts::NONE ? 0 : doubts.read(unset_variables, 0));
    }

    // We do not see a variable being read, so every kernel has this doubt, and it has no line.
    void doubt_variables() {
        now.core = now.site.line = 0;
        unset_variables = warn(kinds::READS_UNWRITTEN, "the kernel reads a variable or a member that it has not set");
        doubts.was_read[unset_variables] = true;
    }

    void keep_results() {
        for (int i = 0; i < regions.count; i++) {
            const Region &region = regions.all[i];
            bool has_changed = region.original && memcmp(region.data, region.original, region.bytes);
            free(results[i]);
            results[i] = has_changed ? memcpy(malloc(region.bytes), region.data, region.bytes) : nullptr;
        }
    }

    void hand_back_results() {
        for (int i = 0; i < regions.count; i++)
            if (results[i]) memcpy(regions.all[i].original, results[i], regions.all[i].bytes);
    }

    // The first tensor that the last run left otherwise than the kept results have it.
    const Region *changed_region() const {
        for (int i = 0; i < regions.count; i++) {
            const Region &region = regions.all[i];
            if (region.original && memcmp(region.data, results[i] ? results[i] : region.original, region.bytes))
                return &region;
        }
        return nullptr;
    }

    // Runs the kernel with poison for one doubt, or for all.
    bool poison_matters(int poisoned) {
        doubts.poisoned = poisoned;
        run_once();
        return run.has_stopped || changed_region();
    }

    // Adds to a doubt what its poison did in the last run. Returns whether that run came to its end.
    bool accuse(Problem &doubt) {
        char *end = doubt.message + strlen(doubt.message);
        size_t room = doubt.message + sizeof doubt.message - end;
        if (run.has_stopped) {
            snprintf(end, room, ", and other values there make it fail: %s", run.reason.message);
            failure = doubt;
            failure.severity = FAULT;
            return false;
        }
        snprintf(end, room, ", and %s depends on those bytes", changed_region()->name);
        doubt.severity = SUSPICION;
        return true;
    }

    // Makes a suspicion of each doubt that reaches an output, and then keeps the poisoned results.
    // Returns false if poison stops the kernel.
    bool settle_doubts() {
        for (uint8_t poison : POISONS) {
            doubts.poison = poison;
            if (!poison_matters(Doubts::ALL)) continue;
            int first = Doubts::NONE;
            bool has_culprit = false;
            for (int number = 0; number < Warnings::CAPACITY; number++) {
                if (!doubts.was_read[number]) continue;
                if (first == Doubts::NONE) first = number;
                if (!poison_matters(number)) continue;
                if (!accuse(warnings.problems[number])) return false;
                has_culprit = true;
            }
            // What takes several doubts together is put down to the first of them.
            bool is_unexplained = poison_matters(Doubts::ALL) && (run.has_stopped || !has_culprit);
            if (is_unexplained && !accuse(warnings.problems[first])) return false;
            keep_results();
            break;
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
// The gravest come first, and there is at most one fault or gap.
template <class... Parameters>
int launch(void (*kernel)(Parameters...), const Launch &launch, Problem *problems, int room) {
    static_assert(sizeof...(Parameters) <= Regions::CAPACITY);
    Entry<Parameters...>::kernel = kernel;
    Launcher launcher(launch, Entry<Parameters...>::call);
    int count = 0;
    if (!launcher.run_and_check(sizeof...(Parameters))) problems[count++] = launcher.failure;
    count = launcher.add_problems(SUSPICION, problems, count, room);
    return launcher.add_problems(WARNING, problems, count, room);
}

}  // namespace gradfuzz

// This comes last, since it makes every loop after it count its turns.
#include "kernel_operator.h"
