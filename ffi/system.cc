#include "ffi/system.h"

#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <fstream>

namespace mpk {

namespace fs = std::filesystem;

std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

long long EnvironmentNumber(const char* name, long long otherwise, long long least) {
  const std::string text = Environment(name);
  if (text.empty()) return otherwise;
  long long value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || *end != '\0' || value < least) {
    Fail(name, " must be a whole number of at least ", least, ", not '", text, "'");
  }
  return value;
}

std::string ReadFile(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) Fail("cannot read ", path, ": ", std::strerror(errno));
  return Concat(file.rdbuf());
}

void WriteFile(const fs::path& path, std::string_view data) {
  fs::create_directories(path.parent_path());
  std::ofstream file(path, std::ios::binary);
  file.write(data.data(), data.size());
  file.close();
  if (!file) Fail("cannot write ", path, ": ", std::strerror(errno));
}

TemporaryFolder::TemporaryFolder() {
  const std::string chosen = Environment("TMPDIR");
  const fs::path parent = fs::absolute(chosen.empty() ? "/tmp" : chosen);
  std::string name = parent / "jax_mpk.XXXXXX";
  if (!mkdtemp(name.data())) {
    Fail("cannot make a folder in ", parent, ": ", std::strerror(errno), ". Set TMPDIR to a writable folder");
  }
  path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace mpk
