// Operators on whole tensors, as in `dst = a + b`.
#pragma once

#include "arithmetic.h"
#include "selection.h"

namespace gradfuzz::api {

// `call` has the operands as `a` and `b`, and the tensor that is assigned to as `dst`.
#define GRADFUZZ_OPERATOR(symbol, call)                                                                        \
    template <class T> auto operator symbol(const LocalTensor<T> &a, WithSite<LocalTensor<Same<T>>> second) {  \
        return Pending{[a, b = second.value, site = second.site](const auto &dst) { call; }};                  \
    }

GRADFUZZ_OPERATOR(+, Add(dst, a, b, dst.GetSize(), site))
GRADFUZZ_OPERATOR(-, Sub(dst, a, b, dst.GetSize(), site))
GRADFUZZ_OPERATOR(*, Mul(dst, a, b, dst.GetSize(), site))
GRADFUZZ_OPERATOR(/, Div(dst, a, b, dst.GetSize(), site))
GRADFUZZ_OPERATOR(&, And(dst, a, b, dst.GetLength() / sizeof(uint16_t), site))
GRADFUZZ_OPERATOR(|, Or(dst, a, b, dst.GetLength() / sizeof(uint16_t), site))
GRADFUZZ_OPERATOR(<, Compare(dst, a, b, CMPMODE::LT, a.GetSize(), site))
GRADFUZZ_OPERATOR(>, Compare(dst, a, b, CMPMODE::GT, a.GetSize(), site))
GRADFUZZ_OPERATOR(<=, Compare(dst, a, b, CMPMODE::LE, a.GetSize(), site))
GRADFUZZ_OPERATOR(>=, Compare(dst, a, b, CMPMODE::GE, a.GetSize(), site))
GRADFUZZ_OPERATOR(==, Compare(dst, a, b, CMPMODE::EQ, a.GetSize(), site))
GRADFUZZ_OPERATOR(!=, Compare(dst, a, b, CMPMODE::NE, a.GetSize(), site))

}  // namespace gradfuzz::api
