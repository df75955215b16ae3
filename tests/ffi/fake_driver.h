// The state of a pretend libcuda, which has one H100-like card for each context, with that context's number.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#ifndef DRIVER_VERSION
#define DRIVER_VERSION 13000
#endif

struct FakeDriver {
  // What the harness sets.
  int version = DRIVER_VERSION;
  bool capturing = false;
  int blocks_an_sm = 1;
  unsigned fault_to_write = 0xFFFFFFFFu;
  size_t parameter_bytes = 40;
  std::set<std::pair<int, int>> unreachable;  // from one card to another
  int peer_status = 0;

  // What the driver saw.
  std::string calls;
  int modules = 0;
  const void* image = nullptr;
  static thread_local void* current_context;
  unsigned grid = 0, block = 0, shared_bytes = 0;
  void* first_pointer = nullptr;
  std::set<std::pair<int, int>> peers;
  std::map<void*, int> owners;  // of device memory
  std::map<int, std::vector<char>> last_parameters;
};

extern FakeDriver fake;
