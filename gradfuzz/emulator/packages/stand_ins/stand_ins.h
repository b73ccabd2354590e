// Stand-ins for the host libraries of CANN that a package's tiling library links against.
//
// That library was compiled against CANN's headers and has their accessors inlined. So the names
// here must mangle as CANN's do, and the members must lie where CANN's lie. It uses libstdc++'s
// old ABI, and so does this code.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace gert {
class TilingContext;
}

namespace ge {

class AscendString {
  public:
    AscendString(const char *text);
    const char *GetString() const;
    size_t Hash() const;
    bool operator==(const AscendString &other) const;
    bool operator<(const AscendString &other) const;

  private:
    std::shared_ptr<std::string> text_;
};

}  // namespace ge

namespace optiling {

struct FieldInfo {
    const char *c_type;
    const char *name;
    size_t length;
    const char *struct_name;
    size_t struct_size;
    const char *kind;  // "0" for a scalar, "1" for an array, "2" for a struct
};

// The base of each tiling struct. A setter writes its field straight into the buffer.
class TilingDef {
  public:
    void CheckAlignAndGenPlaceHolder(const char *name, size_t alignment);
    void InitData();
    void SetDataPtr(void *memory);
    void SaveToBuffer(void *memory, size_t capacity);
    size_t GetDataSize() const;

    std::vector<FieldInfo> fields;
    uint8_t *buffer = nullptr;
    size_t size = 0;
    const char *class_name = nullptr;
    std::vector<std::pair<TilingDef *, size_t>> nested;  // each with its offset
    size_t unused = 0;
    bool buffer_is_borrowed = false;
    uint8_t reserved[135] = {};

  private:
    void share_buffer_with_nested();
};
static_assert(sizeof(FieldInfo) == 48 && sizeof(TilingDef) == 216);

using MakeTilingDef = std::shared_ptr<TilingDef> (*)();

class CTilingDataClassFactory {
  public:
    static CTilingDataClassFactory &GetInstance();
    void RegisterTilingData(const char *name, MakeTilingDef make);
};

}  // namespace optiling

namespace ops {

using TilingFunction = uint32_t (*)(gert::TilingContext *);

class OpAICoreDef {
  public:
    OpAICoreDef &SetTiling(TilingFunction function);
    TilingFunction &GetTiling();
    void *&GetCheckSupport();
    void *&GetOpSelectFormat();
    void *&GetOpSpecInfo();
    void *&GetOpSupportInfo();
    void *&GetParamGeneralize();
};

class OpDef {
  public:
    OpDef(const char *name);
};

}  // namespace ops

// Ends the tiling function under way, which then counts as not emulated for want of `what`.
extern "C" void *gradfuzz_lacking(const char *what, void *object);

namespace gradfuzz {

// Adds to what the tiling function under way has logged, which explains a refusal.
void note_logged(const std::string &line);

}  // namespace gradfuzz
