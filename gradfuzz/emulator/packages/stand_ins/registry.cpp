// What a tiling library registers as it loads, and the calls by which Python gets at it.
#include <exception>

#include "stand_ins.h"

namespace gradfuzz {

// Either a tiling function or a tiling struct.
struct Registration {
    const char *name;
    void *function;
    optiling::MakeTilingDef make;
};

namespace {

// Thrown through the tiling function. It is no std::exception, which that function might catch.
struct Lacking {
    std::string what;
};

enum Outcome { TILED, REFUSED, LACKING };

std::vector<Registration> registrations;
const char *op_being_defined;
thread_local bool is_tiling;
thread_local std::string logged;

}  // namespace

void note_logged(const std::string &line) {
    logged += line + "\n";
}

// Null past the last one.
extern "C" const Registration *gradfuzz_registration(size_t index) {
    return index < registrations.size() ? &registrations[index] : nullptr;
}

// A fresh instance, which lives as long as the process.
extern "C" const optiling::TilingDef *gradfuzz_instance(optiling::MakeTilingDef make) {
    return (new std::shared_ptr<optiling::TilingDef>(make()))->get();
}

// Null past the last one.
extern "C" const optiling::FieldInfo *gradfuzz_field(const optiling::TilingDef *tiling_def,
                                                     size_t index) {
    return index < tiling_def->fields.size() ? &tiling_def->fields[index] : nullptr;
}

// `words` becomes the function's log, or what it needed.
extern "C" int gradfuzz_tile(ops::TilingFunction function, gert::TilingContext *context,
                             const char **words) {
    Outcome outcome = REFUSED;
    logged.clear();
    is_tiling = true;
    try {
        outcome = function(context) == 0 ? TILED : REFUSED;
    } catch (const Lacking &lacking) {
        outcome = LACKING;
        logged = lacking.what;
    } catch (const std::exception &error) {
        note_logged(error.what());
    }
    is_tiling = false;
    *words = logged.c_str();
    return outcome;
}

// Every function of CANN that has no stand-in ends here. A library that is loading describes its
// ops to CANN's graph compiler, through builders that return their object, and nothing here needs
// that. But a tiling function must not go on with a made-up answer.
extern "C" void *gradfuzz_lacking(const char *what, void *object) {
    if (is_tiling) {
        throw Lacking{what};
    }
    return object;
}

}  // namespace gradfuzz

namespace ops {

namespace {
TilingFunction latest_function;
void *no_function;
}  // namespace

OpDef::OpDef(const char *name) {
    gradfuzz::op_being_defined = name;
    latest_function = nullptr;
}

OpAICoreDef &OpAICoreDef::SetTiling(TilingFunction function) {
    latest_function = function;
    void *address = reinterpret_cast<void *>(function);
    gradfuzz::registrations.push_back({gradfuzz::op_being_defined, address, nullptr});
    return *this;
}

TilingFunction &OpAICoreDef::GetTiling() { return latest_function; }
void *&OpAICoreDef::GetCheckSupport() { return no_function; }
void *&OpAICoreDef::GetOpSelectFormat() { return no_function; }
void *&OpAICoreDef::GetOpSpecInfo() { return no_function; }
void *&OpAICoreDef::GetOpSupportInfo() { return no_function; }
void *&OpAICoreDef::GetParamGeneralize() { return no_function; }

}  // namespace ops

namespace optiling {

CTilingDataClassFactory &CTilingDataClassFactory::GetInstance() {
    static CTilingDataClassFactory factory;
    return factory;
}

void CTilingDataClassFactory::RegisterTilingData(const char *name, MakeTilingDef make) {
    gradfuzz::registrations.push_back({name, nullptr, make});
}

}  // namespace optiling
