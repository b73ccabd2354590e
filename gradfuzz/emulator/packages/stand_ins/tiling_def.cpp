// The host's side of a tiling struct: a list of fields, and a buffer that holds their values.
#include <cstring>
#include <stdexcept>

#include "stand_ins.h"

namespace optiling {

// The padding gets no name, which is how Python tells it from a field.
void TilingDef::CheckAlignAndGenPlaceHolder(const char *, size_t alignment) {
    size_t padding = (alignment - size % alignment) % alignment;
    if (padding > 0) {
        fields.push_back({"uint8_t", "", padding, nullptr, 0, "1"});
        size += padding;
    }
}

// The destructor, which is inlined in the package, frees the buffer unless it is borrowed.
void TilingDef::InitData() {
    buffer = new uint8_t[size]();
    share_buffer_with_nested();
}

void TilingDef::SetDataPtr(void *memory) {
    if (!buffer_is_borrowed) {
        delete[] buffer;
    }
    buffer = static_cast<uint8_t *>(memory);
    buffer_is_borrowed = true;
    share_buffer_with_nested();
}

void TilingDef::share_buffer_with_nested() {
    for (auto [inner, offset] : nested) {
        inner->SetDataPtr(buffer + offset);
    }
}

void TilingDef::SaveToBuffer(void *memory, size_t capacity) {
    if (size > capacity) {
        throw std::length_error("the tiling data does not fit the buffer that it is saved to");
    }
    std::memmove(memory, buffer, size);
}

size_t TilingDef::GetDataSize() const {
    return size;
}

}  // namespace optiling
