// Lets a program on a GPU ask the host something, and go on working until it needs the reply.
//
// The thread that launches the program does the host's part, between two launches. So the device never
// waits for anything that a host could fail to send.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "ffi/buffers.h"
#include "ffi/cuda_driver.h"

namespace mpk {

// Fills the reply to a message. Both are in the host's memory.
using Answer = std::function<void(std::string_view message, Buffer reply)>;

// Before a run, since to pin memory may wait for a kernel that waits for this rank.
void PrepareToPost(cuda::Stream stream, size_t message_bytes, size_t reply_bytes);

// Sends a message on its way, after the stream's work so far. A run has one on its way at most.
void Post(cuda::Stream stream, int64_t run, Buffer message, size_t reply_bytes);

// Waits for that message alone, and copies its reply after the stream's work so far.
void Collect(cuda::Stream stream, int64_t run, Buffer reply, const Answer& answer);

}  // namespace mpk
