// Every CUDA kernel: report the bytes that it touches, label its tensors "cpu", run the CPU's, and label them back.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "memory.h"

namespace emulated {

enum Memory : int64_t { DEVICE, PINNED, PAGEABLE };  // as in ../timeline.py

constexpr size_t MOST_BYTES_BLANKED = 1 << 20;  // DeepSpeed's default buckets take gigabytes, and are barely used

struct ProtectedFields : c10::TensorImpl {
  static constexpr auto device = &ProtectedFields::device_opt_;
};

inline void label(const c10::Storage& storage, c10::Device device) {
  auto& data = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  if (device.is_cuda() && !block_of(data)) {
    data = adopt(std::move(data), device);  // the CPU's kernel has allocated it
  } else {
    data.unsafe_set_device(device);
  }
}

inline void label(const at::Tensor& tensor, c10::Device device) {
  auto* inner = tensor.unsafeGetTensorImpl();
  inner->_change_backend_component_keys(device);
  inner->*ProtectedFields::device = device;
  if (tensor.has_storage()) label(tensor.storage(), device);
}

template <class Visit>
void for_each_tensor(const c10::IValue& value, Visit visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
  }
}

// Appends the fields of a `Span` of ../timeline.py.
inline void add_span(Values& spans, const at::Tensor& tensor, bool writes) {
  if (!tensor.numel() || !tensor.has_storage()) return;
  int64_t elements = 1;
  for (int64_t d = 0; d < tensor.dim(); d++) elements += (tensor.size(d) - 1) * tensor.stride(d);
  const int64_t size = tensor.element_size();
  const int64_t start = reinterpret_cast<int64_t>(tensor.storage().data()) + tensor.storage_offset() * size;
  const int64_t block = tensor.is_cuda() ? block_of(tensor.storage().data_ptr()) : pinned_block_at(start);
  const Memory memory = tensor.is_cuda() ? DEVICE : block ? PINNED : PAGEABLE;
  spans.insert(spans.end(), {memory, block, start, start + elements * size, writes});
}

class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack& stack) : op_(op), stack_(stack), name_(op.schema().name()) {}

  void run() {
    const auto& declared = op_.schema().arguments();
    c10::IValue* arguments = stack_.data() + stack_.size() - declared.size();
    if (name_ == "aten::record_stream") {
      report("record_stream", {block_of(arguments[0].toTensor().storage().data_ptr()), arguments[1].toStream().id()});
      return torch::jit::drop(stack_, declared.size());
    }
    for (size_t i = 0; i < declared.size(); i++) take(arguments[i], i, declared[i].alias_info());
    if (!device_) device_ = gpu();
    if (copies()) {
      announce("copy", {current_stream, arguments[2].toBool()});
    } else {
      announce("kernel", {current_stream}, selects_by_mask_ ? "aten::masked_select" : name_);
    }
    run_on_the_cpu();
    if (copies()) return void(report("copied", {}));
    label_results();
    announce("results", {current_stream}, name_);
  }

 private:
  bool copies() const { return name_ == "aten::copy_"; }
  bool indexes() const { return name_ == "aten::index" || name_ == "aten::_index_put_impl_"; }
  bool leaves_blank() const { return name_ == "aten::empty" || name_ == "aten::empty_strided"; }
  bool ignores_data() const { return name_ == "aten::set_" || name_ == "aten::resize_" || name_ == "aten::is_set_to"; }

  void announce(const char* event, Values values, const std::string& name = "") {
    if (spans_.empty()) return;
    values.insert(values.end(), spans_.begin(), spans_.end());
    spans_.clear();
    report(event, values, name.c_str());
  }

  void take(c10::IValue& argument, size_t position, const c10::AliasInfo* alias) {
    if (argument.isDevice() && argument.toDevice().is_cuda()) {
      device_ = gpu(argument.toDevice().index());
      TORCH_CHECK(device_->index() < device_count, "CUDA error: invalid device ordinal");
      argument = c10::Device(c10::kCPU);
    }
    has_generator_ |= argument.isGenerator();
    if (argument.isStorage() && argument.toStorage().device().is_cuda()) storages_.push_back(argument.toStorage());
    const bool writes = alias && alias->isWrite(), only_views = alias && !writes;
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      const bool is_index = indexes() && position == 1;
      if (tensor.is_cuda()) {
        check_device(copies() || !device_ || *device_ == tensor.device(), tensor);
        if (!device_) device_ = tensor.device();
        on_device_.emplace_back(tensor, tensor.device());
        selects_by_mask_ |= is_index && name_ == "aten::index" && tensor.scalar_type() == c10::kBool;
      } else {
        check_device(copies() || is_index || (tensor.dim() == 0 && !writes), tensor);
        on_host_.push_back(tensor);
      }
      if (!ignores_data() && !only_views && (copies() || tensor.is_cuda())) add_span(spans_, tensor, writes);
    });
  }

  void check_device(bool is_allowed, const at::Tensor& tensor) const {
    TORCH_CHECK(is_allowed, "Expected all tensors to be on the same device, but found ", device_.value_or(gpu()),
                " and ", tensor.device(), " in ", name_);
  }

  void label_arguments(bool as_cpu) {
    const c10::Device cpu(c10::kCPU);
    for (auto& [tensor, home] : on_device_) label(tensor, as_cpu ? cpu : home);
    for (auto& storage : storages_) label(storage, as_cpu ? cpu : *device_);
  }

  // Called again, it undoes itself.
  void exchange_generators() const {
    if (op_.hasTag(at::Tag::nondeterministic_seeded) && !has_generator_) {
      report("exchange_generators", {device_->index()});
    }
  }

  void run_on_the_cpu() {
    exchange_generators();
    label_arguments(true);
    const auto restore = c10::make_scope_exit([&] {
      label_arguments(false);
      exchange_generators();
    });
    at::AutoDispatchBelowADInplaceOrView without_autograd;
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack_);
  }

  void label_results() {
    for (size_t i = stack_.size() - op_.schema().returns().size(); i < stack_.size(); i++) {
      for_each_tensor(stack_[i], [&](const at::Tensor& tensor) {
        const auto is_same = [&](const at::Tensor& other) { return other.is_same(tensor); };
        if (tensor.is_cuda() || std::any_of(on_host_.begin(), on_host_.end(), is_same)) return;
        const bool is_new = tensor.has_storage() && !tensor.storage().device().is_cuda();
        // All ones is NaN in every floating type, so reading memory that nothing has written shows in the results.
        if (leaves_blank() && tensor.storage().nbytes()) {
          std::memset(tensor.storage().mutable_data(), 0xFF, std::min(tensor.storage().nbytes(), MOST_BYTES_BLANKED));
        }
        label(tensor, *device_);
        if (is_new && !leaves_blank()) add_span(spans_, tensor, true);
      });
    }
  }

  const c10::OperatorHandle& op_;
  torch::jit::Stack& stack_;
  const std::string& name_;
  std::optional<c10::Device> device_;
  std::vector<std::pair<at::Tensor, c10::Device>> on_device_;
  std::vector<at::Tensor> on_host_;
  std::vector<c10::Storage> storages_;
  Values spans_;
  bool selects_by_mask_ = false, has_generator_ = false;
};

inline void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) { Call(op, *stack).run(); }

// The libraries are never deleted, which would take the kernels away.
inline void register_kernels() {
  using torch::Library;
  const auto kernel = torch::CppFunction::makeFromBoxedFunction<run_kernel>;
  (new Library(Library::IMPL, "_", c10::DispatchKey::CUDA, __FILE__, __LINE__))->fallback(kernel());
  // A composite kernel comes before the fallback, and would look for device code that a CPU build lacks.
  auto* aten = new Library(Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findOp(name);
    if (!name.name.starts_with("aten::") || !op || !op->hasSchema()) continue;
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) continue;
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || name.name == "aten::copy_") {
      aten->impl(c10::toString(name).c_str(), kernel());
    }
  }
}

}  // namespace emulated
