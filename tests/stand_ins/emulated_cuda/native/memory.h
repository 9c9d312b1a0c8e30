// Device memory and pinned memory. Both are host memory, in blocks whose life Python follows.
#pragma once

#include <c10/core/CPUAllocator.h>

#include <cstring>
#include <map>
#include <mutex>

#include "report.h"

namespace emulated {

inline std::mutex memory_lock;
inline Values freed_blocks;                      // Python collects them, since a deleter must not take the GIL
inline std::map<int64_t, int64_t> pinned_sizes;  // by address

struct Block {
  c10::DataPtr memory;
  int64_t number;
};

inline void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  std::lock_guard<std::mutex> guard(memory_lock);
  freed_blocks.push_back(block->number);
}

// Zero if there is none.
inline int64_t take_freed_block() {
  std::lock_guard<std::mutex> guard(memory_lock);
  if (freed_blocks.empty()) return 0;
  const int64_t number = freed_blocks.back();
  freed_blocks.pop_back();
  return number;
}

// Makes host memory a block of the device, allocated on the current stream.
inline c10::DataPtr adopt(c10::DataPtr memory, c10::Device device) {
  void* data = memory.get();
  auto* block = new Block{std::move(memory), next_number()};
  report("allocate", {block->number, current_stream});
  return c10::DataPtr(data, block, free_block, device);
}

// Zero if it is not the device's memory.
inline int64_t block_of(const c10::DataPtr& data) {
  return data.get_deleter() == free_block ? static_cast<Block*>(data.get_context())->number : 0;
}

// Where the pinned allocation around this address starts, or zero.
inline int64_t pinned_block_at(int64_t address) {
  std::lock_guard<std::mutex> guard(memory_lock);
  auto after = pinned_sizes.upper_bound(address);
  if (after == pinned_sizes.begin()) return 0;
  const auto [start, size] = *std::prev(after);
  return address <= start + size ? start : 0;
}

struct HostBackedAllocator : c10::Allocator {
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
};

struct DeviceAllocator : HostBackedAllocator {
  c10::DataPtr allocate(size_t size) override { return adopt(c10::GetCPUAllocator()->allocate(size), gpu()); }
};

// Never frees, so that a copy in flight always has somewhere to land. torch's own waits for such copies.
struct PinnedAllocator : HostBackedAllocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = std::aligned_alloc(64, size / 64 * 64 + 64);
    std::lock_guard<std::mutex> guard(memory_lock);
    pinned_sizes[reinterpret_cast<int64_t>(data)] = size;
    return c10::DataPtr(data, c10::Device(c10::kCPU));
  }
};

inline DeviceAllocator device_allocator;
inline PinnedAllocator pinned_allocator;

}  // namespace emulated
