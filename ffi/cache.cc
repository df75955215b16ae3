// An entry is a file named by its key's hash. It holds a checksum of key and value, then the value.
#include "ffi/cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <memory>
#include <tuple>
#include <vector>

#include "ffi/sha256.h"
#include "ffi/system.h"

namespace mpk {
namespace {

namespace fs = std::filesystem;

constexpr long long kDefaultLimitMegabytes = 512;
constexpr char kEntryExtension[] = ".entry";
constexpr char kPartialPrefix[] = "partial.";
constexpr std::chrono::hours kAbandonedAfter{1};

std::atomic<long long> compilations{0};

struct CloseFile {
  void operator()(FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<FILE, CloseFile>;

File Adopt(int descriptor, const char* mode) {
  if (descriptor < 0) return nullptr;
  File file(fdopen(descriptor, mode));
  if (!file) close(descriptor);
  return file;
}

uintmax_t LimitBytes() {
  const long long megabytes = EnvironmentNumber("JAX_MPK_CACHE_MAX_MB", kDefaultLimitMegabytes, 0);
  return static_cast<uintmax_t>(std::min(megabytes, 1LL << 40)) << 20;
}

// Entries are executable code, so one that another user could have written is never loaded.
bool IsPrivate(const struct stat& status) {
  return status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

bool MakePrivateFolder(const fs::path& folder) {
  std::error_code ignored;
  fs::create_directories(folder.parent_path(), ignored);
  mkdir(folder.c_str(), S_IRWXU);
  struct stat status;
  return stat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && IsPrivate(status);
}

fs::path EntryPath(const fs::path& folder, std::string_view key) {
  return folder / (Sha256(key) + kEntryExtension);
}

// Removes the least recently used entries beyond the limit, and what crashed writers left behind.
void Trim(const fs::path& folder, uintmax_t limit) {
  std::vector<std::tuple<fs::file_time_type, uintmax_t, fs::path>> entries;
  std::error_code listing, gone;
  for (fs::directory_iterator it(folder, listing), end; !listing && it != end; it.increment(listing)) {
    const auto used = it->last_write_time(gone);
    const uintmax_t size = gone ? 0 : it->file_size(gone);
    if (gone) continue;
    if (it->path().extension() == kEntryExtension) {
      entries.emplace_back(used, size, it->path());
    } else if (it->path().filename().string().rfind(kPartialPrefix, 0) == 0 &&
               fs::file_time_type::clock::now() - used > kAbandonedAfter) {
      fs::remove(it->path(), gone);
    }
  }
  std::sort(entries.rbegin(), entries.rend());
  uintmax_t total = 0;
  for (const auto& [used, size, path] : entries) {
    if ((total += size) > limit) fs::remove(path, gone);
  }
}

}  // namespace

fs::path CacheFolder() {
  // A subfolder of our own, so that its mode and its trimming never touch the user's files.
  if (fs::path chosen = Environment("JAX_MPK_CACHE_DIR"); !chosen.empty()) return chosen / "kernels";
  if (fs::path xdg = Environment("XDG_CACHE_HOME"); xdg.is_absolute()) return xdg / "jax_mpk/kernels";
  if (fs::path home = Environment("HOME"); !home.empty()) return home / ".cache/jax_mpk/kernels";
  return {};
}

std::optional<std::string> CacheGet(std::string_view key) {
  const fs::path folder = CacheFolder();
  if (folder.empty()) return std::nullopt;
  const int flags = O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
  const File file = Adopt(open(EntryPath(folder, key).c_str(), flags), "rb");
  struct stat status;
  if (!file || fstat(fileno(file.get()), &status) != 0 || !S_ISREG(status.st_mode) || !IsPrivate(status)) {
    return std::nullopt;
  }
  const uintmax_t size = status.st_size;
  if (size < kDigestLength || size > LimitBytes()) return std::nullopt;
  std::string entry(size, '\0');
  if (std::fread(entry.data(), 1, size, file.get()) != size) return std::nullopt;
  std::string value = entry.substr(kDigestLength);
  if (entry.compare(0, kDigestLength, DigestOf({key, value})) != 0) return std::nullopt;
  futimens(fileno(file.get()), nullptr);  // marks it as recently used
  return value;
}

bool CachePut(std::string_view key, std::string_view value) {
  const fs::path folder = CacheFolder();
  const uintmax_t limit = LimitBytes();
  const std::string entry = DigestOf({key, value}).append(value);
  if (folder.empty() || entry.size() > limit || !MakePrivateFolder(folder)) return false;

  std::string partial = folder / Concat(kPartialPrefix, "XXXXXX");
  File file = Adopt(mkostemp(partial.data(), O_CLOEXEC), "wb");
  if (!file) return false;
  const bool stored = std::fwrite(entry.data(), 1, entry.size(), file.get()) == entry.size() &&
                      std::fclose(file.release()) == 0 &&
                      std::rename(partial.c_str(), EntryPath(folder, key).c_str()) == 0;
  if (!stored) unlink(partial.c_str());
  Trim(folder, limit);
  return stored;
}

std::string CompileOnce(std::string_view key, const std::function<std::string()>& compile) {
  if (auto cached = CacheGet(key)) return *std::move(cached);
  ++compilations;
  std::string compiled = compile();
  CachePut(key, compiled);
  return compiled;
}

long long CompilationCount() { return compilations; }

}  // namespace mpk
