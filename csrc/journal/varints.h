// Numbers that take as many bytes as they need: seven bits a byte, lowest first.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>

namespace commtrace {

inline void appendVarint(std::string& bytes, uint64_t number) {
  for (; number >= 0x80; number >>= 7) {
    bytes.push_back(static_cast<char>(number | 0x80));
  }
  bytes.push_back(static_cast<char>(number));
}

template <class... Number>
void appendVarints(std::string& bytes, Number... numbers) {
  for (const uint64_t number : {static_cast<uint64_t>(numbers)...}) {
    appendVarint(bytes, number);
  }
}

}  // namespace commtrace
