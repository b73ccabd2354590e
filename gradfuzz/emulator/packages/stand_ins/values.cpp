// CANN's strings, shapes and attributes.
#include <cstring>
#include <functional>
#include <numeric>

#include "stand_ins.h"

namespace ge {

AscendString::AscendString(const char *text)
    : text_(std::make_shared<std::string>(text != nullptr ? text : "")) {}

const char *AscendString::GetString() const {
    return text_ ? text_->c_str() : "";
}

size_t AscendString::Hash() const {
    return std::hash<std::string>()(GetString());
}

bool AscendString::operator==(const AscendString &other) const {
    return std::strcmp(GetString(), other.GetString()) == 0;
}

bool AscendString::operator<(const AscendString &other) const {
    return std::strcmp(GetString(), other.GetString()) < 0;
}

class Shape {
  public:
    Shape(const std::vector<int64_t> &sizes);
    std::vector<int64_t> GetDims() const;
    size_t GetDimNum() const;
    int64_t GetShapeSize() const;

  private:
    std::shared_ptr<std::vector<int64_t>> sizes_;
};

Shape::Shape(const std::vector<int64_t> &sizes)
    : sizes_(std::make_shared<std::vector<int64_t>>(sizes)) {}

std::vector<int64_t> Shape::GetDims() const {
    return *sizes_;
}

size_t Shape::GetDimNum() const {
    return sizes_->size();
}

int64_t Shape::GetShapeSize() const {
    return std::accumulate(sizes_->begin(), sizes_->end(), int64_t{1}, std::multiplies<>());
}

}  // namespace ge

namespace gert {

// tiling_context.py lays this out.
class RuntimeAttrs {
  public:
    const void *GetPointerByIndex(size_t index) const;
    size_t GetAttrNum() const;

  private:
    size_t count_;
    const void *const *values_;
};

const void *RuntimeAttrs::GetPointerByIndex(size_t index) const {
    return index < count_ ? values_[index] : nullptr;
}

size_t RuntimeAttrs::GetAttrNum() const {
    return count_;
}

}  // namespace gert
