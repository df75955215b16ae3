#include "ffi/headers.h"

#include <algorithm>

#include "ffi/sha256.h"
#include "ffi/system.h"

namespace mpk {
namespace {

namespace fs = std::filesystem;

std::vector<Header> EmbeddedHeaders() {
  return {
#include "embedded_headers.inc"
  };
}

std::vector<Header> HeadersIn(const fs::path& folder) {
  if (!fs::is_directory(folder)) Fail("JAX_MPK_CSRC_DIR is ", folder, ", which is not a folder");
  std::vector<Header> headers;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file())
      headers.push_back({entry.path().lexically_relative(folder), ReadFile(entry)});
  }
  return headers;
}

}  // namespace

const std::vector<Header>& Headers() {
  static const std::vector<Header> sorted = [] {
    const std::string folder = Environment("JAX_MPK_CSRC_DIR");
    std::vector<Header> headers = folder.empty() ? EmbeddedHeaders() : HeadersIn(folder);
    std::sort(headers.begin(), headers.end(),
              [](const Header& a, const Header& b) { return a.name < b.name; });
    return headers;
  }();
  return sorted;
}

const std::string& HeadersDigest() {
  static const std::string digest = [] {
    std::string digests;
    for (const Header& header : Headers()) digests += DigestOf({header.name, header.text});
    return Sha256(digests);
  }();
  return digest;
}

}  // namespace mpk
