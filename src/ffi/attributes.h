// Reads a call's attributes into a struct, which lists its fields in `ForEachField(visit)`:
//
//   visit("name", field)          a number, a flag, a string_view, or another such struct
//   visit("name", field, last)    an enum, whose values are 0 to `last`
//
// A field that the call lacks keeps its default, so that must mean what older calls meant.
#pragma once

#include <string>
#include <string_view>

#include "core/arithmetic.h"
#include "ffi/buffers.h"

namespace jaxops {

// Names the public function that a call serves, for errors. Every target takes it.
constexpr std::string_view kOpAttribute = "op";

struct NoAttributes {
  void ForEachField(auto) {}
};

// What a handler does not know may change the result, so it is refused rather than ignored.
inline Status Unknown(const std::string& what) {
  return Status::Error(what + " is unknown. The program may be from a later jaxops");
}

template <typename Fields>
Status ReadAttributes(const ffi::Dictionary& attributes, Fields& fields);

template <typename Field>
Status ReadField(const ffi::Dictionary& attributes, std::string_view name, Field& field) {
  constexpr bool kIsStruct = std::is_class_v<Field> && !std::is_same_v<Field, std::string_view>;
  const auto value = attributes.get<std::conditional_t<kIsStruct, ffi::Dictionary, Field>>(name);
  if (value.has_error()) return Status::Error(std::string(name) + ": " + value.error().message());
  if constexpr (kIsStruct) {
    return ReadAttributes(*value, field);
  } else {
    field = *value;
    return Status::Ok();
  }
}

template <typename Enum>
Status ReadField(const ffi::Dictionary& attributes, std::string_view name, Enum& field, Enum last) {
  int32_t number = 0;
  JAXOPS_TRY(ReadField(attributes, name, number));
  if (!InRange(number, static_cast<int>(last) + 1)) {
    return Unknown(std::string(name) + " " + std::to_string(number));
  }
  field = static_cast<Enum>(number);
  return Status::Ok();
}

template <typename Fields>
Status ReadAttributes(const ffi::Dictionary& attributes, Fields& fields) {
  for (const std::string_view name : attributes) {
    bool is_known = name == kOpAttribute;
    Status read = Status::Ok();
    fields.ForEachField([&](std::string_view own, auto& field, auto... last) {
      if (own == name) is_known = true, read = ReadField(attributes, name, field, last...);
    });
    if (!is_known) return Unknown("the attribute " + std::string(name));
    JAXOPS_TRY(read);
  }
  return Status::Ok();
}

}  // namespace jaxops
