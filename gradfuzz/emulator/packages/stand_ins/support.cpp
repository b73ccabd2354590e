// CANN's logs, and its checked forms of libc's functions.
#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "stand_ins.h"

namespace {

constexpr int ERROR_LEVEL = 3;

void record(int level, const char *format, va_list arguments) {
    if (level == ERROR_LEVEL) {
        char line[512];
        std::vsnprintf(line, sizeof line, format, arguments);
        gradfuzz::note_logged(line);
    }
}

}  // namespace

extern "C" int CheckLogLevel(int, int level) {
    return level == ERROR_LEVEL;
}

// Packages declare it both with C's linkage and with C++'s.
extern "C" void record_from_c(int, int level, const char *format, ...) __asm__("DlogRecord");
void record_from_c(int, int level, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    record(level, format, arguments);
    va_end(arguments);
}

void DlogRecord(int, int level, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    record(level, format, arguments);
    va_end(arguments);
}

extern "C" int memcpy_s(void *target, size_t capacity, const void *source, size_t size) {
    if (size > capacity) {
        return ERANGE;
    }
    std::memcpy(target, source, size);
    return 0;
}

extern "C" int memset_s(void *target, size_t capacity, int value, size_t size) {
    if (size > capacity) {
        return ERANGE;
    }
    std::memset(target, value, size);
    return 0;
}

extern "C" int vsnprintf_s(char *text, size_t capacity, size_t, const char *format,
                           va_list arguments) {
    return std::vsnprintf(text, capacity, format, arguments);
}
