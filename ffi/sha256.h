// Content hashes for cache keys and checksums.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

namespace mpk {

constexpr size_t kDigestLength = 64;

// SHA-256, in hexadecimal.
std::string Sha256(std::string_view data);

// A hash of several parts, in which moving a boundary between two parts changes the result.
std::string DigestOf(std::initializer_list<std::string_view> parts);

}  // namespace mpk
