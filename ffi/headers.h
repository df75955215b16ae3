// The files of csrc/, which emitted source includes.
#pragma once

#include <string>
#include <vector>

namespace mpk {

struct Header {
  std::string name;  // relative to csrc/
  std::string text;
};

// The embedded copy, or the folder JAX_MPK_CSRC_DIR. Read once, so that a process sees one version.
const std::vector<Header>& Headers();

const std::string& HeadersDigest();

}  // namespace mpk
