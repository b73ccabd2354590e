// The Ascend C API of a 910B's vector cores, as CANN's manual describes it.
//
// What is not declared here is not emulated: a kernel that uses it fails to compile, by name.
#pragma once

#include "api/arithmetic.h"
#include "api/casts.h"
#include "api/copies.h"
#include "api/filling.h"
#include "api/gathering.h"
#include "api/operators.h"
#include "api/queues.h"
#include "api/reductions.h"
#include "api/scalars.h"
#include "api/selection.h"
#include "api/sorting.h"
#include "api/system.h"

// The API lives inside gradfuzz, where it sees the runtime. Kernels see the API alone.
namespace AscendC {
using namespace gradfuzz::api;
}

#include "api/loops.h"
