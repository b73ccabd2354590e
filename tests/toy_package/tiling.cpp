// A tiling library, which reads its context by offset as CANN's inlined accessors do.
#include <algorithm>
#include <cstring>

#include "stand_ins.h"

namespace gert {
struct RuntimeAttrs {
    const void *GetPointerByIndex(size_t index) const;
};
}  // namespace gert

void DlogRecord(int, int, const char *, ...);
extern "C" int unheard_of();

namespace {

template <class T> T &at(const void *object, size_t offset) {
    return *(T *)((const char *)object + offset);
}

struct Def : optiling::TilingDef {
    void add(const char *type, const char *name, size_t bytes) {
        CheckAlignAndGenPlaceHolder(name, bytes);
        fields.push_back({type, name, 0, nullptr, 0, "0"});
        size += bytes;
    }
};

struct Share : Def {
    Share() {
        class_name = "Share";
        add("uint32_t", "each", 4);
        add("uint32_t", "tail", 4);
        InitData();
    }
};

struct Plan : Def {
    Share share;

    Plan() {
        class_name = "Plan";
        add("bool", "careless", 1);
        add("float", "factor", 4);
        fields.push_back({"struct", "share", 0, "Share", share.size, "2"});
        nested.push_back({&share, size});
        size += share.size;
        InitData();
    }
};

uint32_t tile(gert::TilingContext *context) {
    const void *x = *at<void **>(context, 40);
    if (at<uint64_t>(x, 0) != 1) {
        DlogRecord(0, 3, "[tiling.cpp:1] x must be a vector");
        return 1;
    }
    uint32_t length = at<int64_t>(x, 8);
    auto &attributes = at<gert::RuntimeAttrs>(at<void *>(context, 16), 80 + 48 + 2 * 144);
    Plan plan;
    at<float>(plan.buffer, 4) = *(const float *)attributes.GetPointerByIndex(0);
    at<bool>(plan.buffer, 0) = *(const bool *)attributes.GetPointerByIndex(1);
    uint32_t each = std::max(64u, (length + 319) / 320 * 8), blocks = (length + each - 1) / each;
    at<uint32_t>(plan.share.buffer, 0) = each;
    at<uint32_t>(plan.share.buffer, 4) = length - (blocks - 1) * each;

    void **answers = at<void **>(context, 32);
    at<uint64_t>(answers[0], 0) = blocks == 1 ? 1 : 2;
    at<uint32_t>(answers[1], 0) = blocks;
    const void *data = at<void *>(answers[3], 0);
    plan.SaveToBuffer(at<void *>(data, 16), at<size_t>(data, 0));
    return 0;
}

uint32_t tile_with_more(gert::TilingContext *) {
    return unheard_of();
}

template <class T> std::shared_ptr<optiling::TilingDef> make() {
    return std::make_shared<T>();
}

void define(const char *name, ops::TilingFunction function) {
    ops::OpDef op(name);
    ops::OpAICoreDef().SetTiling(function);
    optiling::CTilingDataClassFactory::GetInstance().RegisterTilingData(name, make<Plan>);
}

const bool registered = [] {
    optiling::CTilingDataClassFactory::GetInstance().RegisterTilingData("ShareOpApi", make<Share>);
    define("Scale", tile);
    define("NewApi", tile);
    define("NewTiling", tile_with_more);
    return true;
}();

}  // namespace
