// Where the kernel is, and what has been found wrong with it.
#pragma once

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "interface.h"

namespace gradfuzz {

// The kinds of problem. Known issues name them, so they do not change.
namespace kinds {
constexpr const char *WRITES_PAST_TENSOR = "writes_past_tensor";
constexpr const char *READS_PAST_TENSOR = "reads_past_tensor";
constexpr const char *READS_UNWRITTEN = "reads_unwritten";
constexpr const char *MISALIGNED = "misaligned";
constexpr const char *OVERFLOWS_LOCAL = "overflows_local";
constexpr const char *MISUSES_QUEUE = "misuses_queue";
constexpr const char *NEVER_ENDS = "never_ends";
constexpr const char *CRASHES = "crashes";
constexpr const char *BREAKS_LIMIT = "breaks_limit";
constexpr const char *NOT_EMULATED = "not_emulated";
}  // namespace kinds

// A line of the kernel. Every API function takes `Site site = Site()` last, and the compiler fills
// that in with the place of the call.
struct Site {
    explicit constexpr Site(const char *file = __builtin_FILE(), int line = __builtin_LINE())
        : file(file), line(line) {}
    const char *file;
    int line;
};

// What the running core did last.
struct Position {
    int core = 0;
    Site site{"", 0};
    const char *api = "the kernel";
};
inline Position now;

// The API function that is running, without the template arguments that the compiler adds.
inline const char *api_name() {
    static char name[64];
    snprintf(name, sizeof name, "%.*s", int(strcspn(now.api, "<")), now.api);
    return name;
}

inline Problem describe(Severity severity, const char *kind, const char *format, va_list values) {
    Problem problem{severity, now.core, now.site.line};
    snprintf(problem.kind, sizeof problem.kind, "%s", kind);
    snprintf(problem.file, sizeof problem.file, "%s", now.site.file);
    vsnprintf(problem.message, sizeof problem.message, format, values);
    return problem;
}

// The warnings of a launch: the first of each kind on each line.
class Warnings {
public:
    // A byte of the shadow memory has to hold the number of a warning, beside two other states.
    static constexpr int CAPACITY = 254;

    int count = 0;
    Problem problems[CAPACITY];

    // Returns the warning's number. Once the table is full, the rest share its last entry.
    int add(const char *kind, const char *format, va_list values) {
        for (int number = 0; number < count; number++) {
            const Key &key = keys[number];
            if (key.site.line == now.site.line && key.site.file == now.site.file && key.kind == kind)
                return number;
        }
        if (count == CAPACITY) return count - 1;
        keys[count] = {kind, now.site};
        problems[count] = describe(WARNING, kind, format, values);
        return count++;
    }

private:
    struct Key {
        const char *kind = nullptr;
        Site site{"", 0};
    };
    Key keys[CAPACITY];
};
inline Warnings warnings;

__attribute__((format(printf, 2, 3))) inline int warn(const char *kind, const char *format, ...) {
    va_list values;
    va_start(values, format);
    int number = warnings.add(kind, format, values);
    va_end(values);
    return number;
}

}  // namespace gradfuzz
