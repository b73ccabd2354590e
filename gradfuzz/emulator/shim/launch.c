/* Serialises kernel calls as JSON, hands them to Python and keeps the last error. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shim.h"

typedef void (*Launcher)(const char *call, int *status);

static Launcher launcher;
static _Thread_local char recent_error[2048];

/* For bookkeeping of a few bytes, whose callers have no way to report a failure. */
static void *required(void *memory) {
    if (memory == NULL) {
        fputs("gradfuzz-emulator: out of host memory\n", stderr);
        abort();
    }
    return memory;
}

void *allocate_zeroed(size_t size) {
    return required(calloc(1, size > 0 ? size : 1));
}

void put(Text *text, const char *format, ...) {
    for (;;) {
        size_t room = text->capacity - text->length;
        va_list arguments;
        va_start(arguments, format);
        size_t needed =
            vsnprintf(room > 0 ? text->bytes + text->length : NULL, room, format, arguments);
        va_end(arguments);
        if (needed < room) {
            text->length += needed;
            return;
        }
        text->capacity = 2 * (text->length + needed) + 256;
        text->bytes = required(realloc(text->bytes, text->capacity));
    }
}

/* Every value is followed by a comma; closing a list or an object takes the last one back. */
void put_closer(Text *text, const char *closer) {
    if (text->length > 0 && text->bytes[text->length - 1] == ',') {
        text->length--;
    }
    put(text, "%s", closer);
}

void put_integer(Text *text, int64_t value) {
    put(text, "%" PRId64 ",", value);
}

void put_integers(Text *text, const int64_t *values, size_t count) {
    put(text, "[");
    for (size_t i = 0; i < count; i++) {
        put_integer(text, values[i]);
    }
    put_closer(text, "],");
}

void put_bool(Text *text, bool value) {
    put(text, value ? "true," : "false,");
}

/* Bit patterns are exact, cover Inf and NaN, and do not depend on the locale. */
void put_real(Text *text, double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    put(text, "{\"real_bits\":%" PRIu64 "},", bits);
}

void put_string(Text *text, const char *value) {
    put(text, "\"");
    for (; value != NULL && *value != '\0'; value++) {
        unsigned char byte = *value;
        if (byte < ' ' || byte > '~' || byte == '"' || byte == '\\') {
            put(text, "\\u%04x", byte);
        } else {
            put(text, "%c", byte);
        }
    }
    put(text, "\",");
}

int fail(int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(recent_error, sizeof recent_error, format, arguments);
    va_end(arguments);
    return status;
}

int not_emulated(int status, const char *name) {
    return fail(status, "gradfuzz-emulator: not emulated: %s", name);
}

/* Consumes the call's text. ctypes swallows exceptions such as KeyboardInterrupt, so the
 * launch counts as failed until Python says otherwise. */
int launch(Text *call, int failure) {
    int status = fail(failure, "gradfuzz-emulator: interrupted");
    launcher(call->bytes, &status);
    free(call->bytes);
    if (status == SUCCESS) {
        recent_error[0] = '\0';
    }
    return status;
}

void gradfuzz_set_launcher(Launcher callback) {
    launcher = callback;
}

void gradfuzz_set_error(const char *message) {
    fail(SUCCESS, "%s", message);
}

const char *aclGetRecentErrMsg(void) {
    return recent_error;
}
