// Makes each of the kernel's loops spend steps, so that even one that calls nothing can be stopped,
// and has a line to show for it.
#pragma once

#include "../runtime/cores.h"

namespace gradfuzz {

constexpr bool take_turn(const char *file, int line) {
    if (__builtin_is_constant_evaluated()) return true;
    now.site = Site(file, line);
    spend(1);
    return true;
}

}  // namespace gradfuzz

#define for(...) for (__VA_ARGS__) if (!::gradfuzz::take_turn(__FILE__, __LINE__)) {} else
#define while(...) while (::gradfuzz::take_turn(__FILE__, __LINE__) && (__VA_ARGS__))
