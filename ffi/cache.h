// The kernel cache on disk. It is only ever a short cut: trouble with the disk is a miss, not an error.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace mpk {

// Empty if the user has no cache folder.
std::filesystem::path CacheFolder();

std::optional<std::string> CacheGet(std::string_view key);

// Returns whether the value was stored.
bool CachePut(std::string_view key, std::string_view value);

// The cached value, or else the result of `compile`, which is stored and counted.
std::string CompileOnce(std::string_view key, const std::function<std::string()>& compile);

// How many times this process has run a compiler on a kernel.
long long CompilationCount();

}  // namespace mpk
