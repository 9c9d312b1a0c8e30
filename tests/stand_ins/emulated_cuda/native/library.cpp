// The functions that Python calls. The rest is in headers, so that torch's own, which are slow, are compiled once.
#include "device.h"
#include "kernels.h"

extern "C" {

void emulated_start(emulated::Listener listener) {
  emulated::listener = listener;
  static c10::impl::DeviceGuardImplRegistrar registrar(c10::kCUDA, new emulated::Guard());
  c10::SetAllocator(c10::kCUDA, &emulated::device_allocator);
  emulated::register_kernels();
}

void emulated_stop() { emulated::listener = nullptr; }

int64_t emulated_device_count() { return emulated::device_count; }
void emulated_set_device_count(int64_t count) { emulated::device_count = count; }
int64_t emulated_device() { return emulated::current_device; }
void emulated_set_device(int64_t index) { emulated::current_device = index; }
int64_t emulated_stream() { return emulated::current_stream; }
void emulated_set_stream(int64_t stream) { emulated::current_stream = stream; }

int64_t emulated_next_number() { return emulated::next_number(); }
int64_t emulated_block_of(c10::TensorImpl* tensor) { return emulated::block_of(tensor->storage().data_ptr()); }
int64_t emulated_take_freed_block() { return emulated::take_freed_block(); }

}
