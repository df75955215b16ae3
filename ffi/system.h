// Small helpers over files and the environment. Failures anywhere in ffi/ are C++ exceptions, which
// the handlers turn into XLA errors and nanobind into Python ones.
#pragma once

#include <filesystem>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace mpk {

template <typename... Parts>
std::string Concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn]] void Fail(const Parts&... parts) {
  throw std::runtime_error(Concat(parts...));
}

// Empty if the variable is not set.
std::string Environment(const char* name);

// Fails unless the variable is unset or a whole number of at least `least`.
long long EnvironmentNumber(const char* name, long long otherwise, long long least);

std::string ReadFile(const std::filesystem::path& path);

// Creates the folders above the file too.
void WriteFile(const std::filesystem::path& path, std::string_view data);

// A private folder that is removed with this object.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  ~TemporaryFolder();
  std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace mpk
