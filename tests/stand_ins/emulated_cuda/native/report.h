// The line to Python, which judges every event (see ../events.py), and each thread's current device and stream.
#pragma once

#include <c10/core/Stream.h>

#include <atomic>
#include <vector>

namespace emulated {

using Values = std::vector<int64_t>;
using Listener = int64_t (*)(const char* event, const char* name, const int64_t* values, int64_t count);

inline Listener listener = nullptr;
inline c10::DeviceIndex device_count = 1;
inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_stream = 0;

// Numbers for blocks, streams and events. They only grow, so a larger block is a younger one.
inline int64_t next_number() {
  static std::atomic<int64_t> last{0};
  return ++last;
}

inline int64_t report(const char* event, const Values& values, const char* name = "") {
  return listener ? listener(event, name, values.data(), values.size()) : 0;
}

inline c10::Device gpu(c10::DeviceIndex index = -1) {
  return c10::Device(c10::kCUDA, index < 0 ? current_device : index);
}

}  // namespace emulated
