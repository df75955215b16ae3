#include "ffi/sha256.h"

#include <array>
#include <cmath>
#include <cstdint>
#include <cstdio>

namespace mpk {
namespace {

using State = std::array<uint32_t, 8>;
constexpr size_t kBlockBytes = 64;

// The standard's constants: leading fraction bits of the square and cube roots of the first primes.
struct Constants {
  State initial;
  std::array<uint32_t, 64> round;

  Constants() {
    auto fraction = [](double root) {
      return static_cast<uint32_t>(std::ldexp(root - std::floor(root), 32));
    };
    size_t found = 0;
    for (int number = 2; found < round.size(); ++number) {
      int divisor = 2;
      while (number % divisor != 0) ++divisor;
      if (divisor != number) continue;
      if (found < initial.size()) initial[found] = fraction(std::sqrt(number));
      round[found++] = fraction(std::cbrt(number));
    }
  }
};

const Constants& constants() {
  static const Constants value;
  return value;
}

uint32_t Rotate(uint32_t x, int bits) { return x >> bits | x << (32 - bits); }

void Compress(State& state, const char* block) {
  const auto& round = constants().round;
  uint32_t words[64] = {};
  for (size_t i = 0; i < kBlockBytes; ++i) words[i / 4] = words[i / 4] << 8 | static_cast<uint8_t>(block[i]);
  for (int i = 16; i < 64; ++i) {
    const uint32_t far = words[i - 15], near = words[i - 2];
    words[i] = words[i - 16] + words[i - 7] + (Rotate(far, 7) ^ Rotate(far, 18) ^ far >> 3) +
               (Rotate(near, 17) ^ Rotate(near, 19) ^ near >> 10);
  }
  State mixed = state;
  for (int i = 0; i < 64; ++i) {
    const auto [a, b, c, d, e, f, g, h] = mixed;
    const uint32_t choice =
        h + (Rotate(e, 6) ^ Rotate(e, 11) ^ Rotate(e, 25)) + ((e & f) ^ (~e & g)) + round[i] + words[i];
    const uint32_t majority = (Rotate(a, 2) ^ Rotate(a, 13) ^ Rotate(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    mixed = {choice + majority, a, b, c, d + choice, e, f, g};
  }
  for (size_t i = 0; i < state.size(); ++i) state[i] += mixed[i];
}

}  // namespace

std::string Sha256(std::string_view data) {
  State state = constants().initial;
  const size_t whole = data.size() / kBlockBytes * kBlockBytes;
  for (size_t at = 0; at < whole; at += kBlockBytes) Compress(state, data.data() + at);

  std::string tail(data.substr(whole));
  tail += '\x80';
  while (tail.size() % kBlockBytes != kBlockBytes - 8) tail += '\0';
  for (int shift = 56; shift >= 0; shift -= 8) tail += static_cast<char>(uint64_t{data.size()} * 8 >> shift);
  for (size_t at = 0; at < tail.size(); at += kBlockBytes) Compress(state, tail.data() + at);

  char hex[kDigestLength + 1];
  for (size_t i = 0; i < state.size(); ++i) std::snprintf(hex + 8 * i, 9, "%08x", state[i]);
  return hex;
}

std::string DigestOf(std::initializer_list<std::string_view> parts) {
  std::string digests;
  for (std::string_view part : parts) digests += Sha256(part);
  return Sha256(digests);
}

}  // namespace mpk
