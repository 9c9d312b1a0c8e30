// What torch's core asks of a CUDA build. Through these, autograd runs its device thread and orders its streams.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "memory.h"

namespace emulated {

struct Guard : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Index = c10::DeviceIndex;
  using Stream = c10::Stream;

  static Stream stream_on(Device device, c10::StreamId number) {
    return Stream(Stream::UNSAFE, gpu(device.index()), number);
  }
  static int64_t number_of(void* event) { return reinterpret_cast<int64_t>(event); }

  c10::DeviceType type() const override { return c10::kCUDA; }
  Index deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return gpu(); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = gpu(device.index()).index(); }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return stream_on(device, current_stream); }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getNewStream(Device device, int) const override { return stream_on(device, next_number()); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream stream) const override {
    const Stream before = getStream(stream.device());
    current_stream = stream.id();
    return before;
  }

  void record(void** event, const Stream& stream, const Index, const c10::EventFlag) const override {
    if (!*event) *event = reinterpret_cast<void*>(next_number());
    report("record_event", {number_of(*event), stream.id()});
  }
  void block(void* event, const Stream& stream) const override {
    report("wait_event", {number_of(event), stream.id()});
  }
  bool queryEvent(void* event) const override { return report("query_event", {number_of(event)}); }
  bool queryStream(const Stream& stream) const override { return report("query_stream", {stream.id()}); }
  void synchronizeEvent(void* event) const override { report("synchronize_event", {number_of(event)}); }
  void synchronizeStream(const Stream& stream) const override { report("synchronize_stream", {stream.id()}); }
  void synchronizeDevice(const Index) const override { report("synchronize_device", {}); }
  double elapsedTime(void*, void*, const Index) const override { return 1; }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    report("record_stream", {block_of(data), stream.id()});
  }
};

}  // namespace emulated

namespace at {

// torch looks this up once, by its name, so the library must be loaded before torch is imported.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return emulated::device_count; }
  DeviceIndex getCurrentDevice() const override { return emulated::current_device; }
  bool isPinnedPtr(const void* data) const override {
    return emulated::pinned_block_at(reinterpret_cast<int64_t>(data));
  }
  Allocator* getPinnedMemoryAllocator() const override { return &emulated::pinned_allocator; }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return detail::getDefaultCPUGenerator(); }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks)

}  // namespace at
