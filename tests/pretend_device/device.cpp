// A backend on torch's spare device type, PrivateUse1. See __init__.py.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/Resize.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <cstdlib>

namespace {

using at::Tensor;
using std::optional;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
// As on a machine with several GPUs, each rank has the device of its own number.
const c10::Device kDevice(kType, std::getenv("LOCAL_RANK") ? std::atoi(std::getenv("LOCAL_RANK")) : 0);

void require_own(optional<at::Device> device) {
  TORCH_CHECK(!device || !device->has_index() || *device == kDevice, "The rank on ", kDevice,
              " has opened a context on ", *device);
}

// Counts the transfers for which a GPU would make the host wait. The copies of a fallback kernel are none.
std::atomic<int64_t> blocking_transfers{0};
thread_local int fallback_depth = 0;

struct InFallback {
  InFallback() { ++fallback_depth; }
  ~InFallback() { --fallback_depth; }
};

// ---- Memory, streams and events. There is one stream, and all work is done at once.

struct HostAllocator : at::Allocator {
  at::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    return {data, data, &c10::free_cpu, kDevice};
  }
  at::DeleterFnPtr raw_deleter() const override { return &c10::free_cpu; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;
REGISTER_ALLOCATOR(kType, &allocator);

struct DeviceGuard : c10::impl::NoOpDeviceGuardImpl<kType> {
  static c10::Stream only_stream() { return c10::Stream(c10::Stream::DEFAULT, kDevice); }

  c10::DeviceIndex deviceCount() const noexcept override { return kDevice.index() + 1; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return only_stream(); }
  c10::Stream getDefaultStream(c10::Device) const override { return only_stream(); }
  c10::Stream getNewStream(c10::Device, int) const override { return only_stream(); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return only_stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return only_stream(); }
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const c10::DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, DeviceGuard);

struct BackendHooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void*) const override { return false; }
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  // FSDP frees and refills its gathered weights by resizing their storage.
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    at::native::resize_bytes_cpu(storage.unsafeGetStorageImpl(), bytes);
  }
};
const bool hooks_registered = (at::RegisterPrivateUse1HooksInterface(new BackendHooks()), true);

// The same memory, seen as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_privateuseone()) return tensor;
  auto options = tensor.options().device(at::kCPU);
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), options);
  TORCH_CHECK(tensor.storage().nbytes() > 0, "A tensor on the pretend device was used after its storage was freed");
  auto keep_alive = [storage = tensor.storage()](void*) {};
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), keep_alive, options);
}

// ---- The kernels that every backend must have.

Tensor empty(at::IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device> device,
             optional<bool>, optional<at::MemoryFormat> format) {
  require_own(device);
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<at::Device> device, optional<bool>) {
  require_own(device);
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, c10::dtype_or_default(dtype));
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!fallback_depth && !non_blocking && from.device() != to.device()) ++blocking_transfers;
  bool same = from.numel() && to.numel() && from.data_ptr() == to.data_ptr() && from.strides() == to.strides();
  if (!same) on_host(to).copy_(on_host(from));
  return to;
}

Tensor copy_from_and_resize(const Tensor& from, const Tensor& to) {
  if (to.sizes() != from.sizes()) at::native::resize_(to, from.sizes(), std::nullopt);
  return copy_from(from, to, true);
}

at::Scalar item(const Tensor& tensor) {
  if (!fallback_depth) ++blocking_transfers;
  return on_host(tensor).item();
}

Tensor as_strided(const Tensor& tensor, at::IntArrayRef size, at::IntArrayRef stride, optional<int64_t> offset) {
  return at::native::as_strided_tensorimpl(tensor, size, stride, offset);
}

const Tensor& resize(const Tensor& tensor, at::IntArrayRef size, optional<at::MemoryFormat> format) {
  return at::native::resize_(tensor, size, format);
}

// As between CPU and CUDA, `parameter.data = ...` may change the device.
bool can_swap_data(const Tensor&, const Tensor&) { return true; }

// ---- Every other operation: check CUDA's rules, then run the CPU's kernel.

void require_same_strides(const std::vector<Tensor>& weights, const std::vector<Tensor>& others) {
  for (size_t i = 0; i < others.size(); ++i) {
    for (int64_t dim = 0; dim < others[i].dim(); ++dim) {
      TORCH_CHECK(others[i].size(dim) == 1 || others[i].stride(dim) == weights[i].stride(dim),
                  "A fused optimizer needs weights, gradients and moments of the same dtype, device, and layout");
    }
  }
}

void check_and_run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& parameters = op.schema().arguments();
  const auto arguments = torch::jit::last(*stack, parameters.size());
  const bool fused = op.schema().name().find("_fused_") != std::string::npos;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto& name = parameters[i].name();
    const bool written = parameters[i].alias_info() && parameters[i].alias_info()->isWrite();
    std::vector<Tensor> tensors;
    if (arguments[i].isTensor()) tensors = {arguments[i].toTensor()};
    if (arguments[i].isTensorList() && name != "indices") tensors = arguments[i].toTensorVector();
    for (const auto& tensor : tensors) {
      if (!tensor.defined() || !tensor.is_cpu()) continue;
      // CUDA accepts a CPU tensor only as a scalar that it reads.
      TORCH_CHECK(tensor.dim() == 0 && !written && !fused, "Expected all tensors to be on the same device, but ",
                  op.schema().name(), " got its argument ", name, " on the CPU");
    }
    if (fused && i > 0 && arguments[i].isTensorList() && name != "state_steps") {
      require_same_strides(arguments[0].toTensorVector(), tensors);
    }
  }
  InFallback guard;
  at::native::cpu_fallback(op, stack);
}

// ---- Autocast: products run in the lower precision, and sums that need it in float32.

template <bool kLower>
void cast_and_run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  const auto dtype = kLower ? at::autocast::get_autocast_dtype(kType) : at::kFloat;
  for (size_t i = stack->size() - op.schema().arguments().size(); i < stack->size(); ++i) {
    auto& argument = (*stack)[i];
    if (argument.isTensor()) {
      argument = at::autocast::cached_cast(dtype, argument.toTensor(), kType);
    } else if (argument.isTensorList()) {
      argument = at::autocast::cached_cast(dtype, at::TensorList(argument.toTensorVector()), kType);
    }
  }
  op.callBoxed(stack);
}

// ---- Collectives: gloo works in place on the same memory.

c10::IValue tensors_on_host(const c10::IValue& value) {
  if (value.isTensor()) return on_host(value.toTensor());
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, tensors_on_host(list.get(i)));
  return list;
}

void run_collective(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (size_t i = stack->size() - op.schema().arguments().size(); i < stack->size(); ++i) {
    (*stack)[i] = tensors_on_host((*stack)[i]);
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

}  // namespace

TORCH_LIBRARY(pretend, library) {
  library.def("blocking_transfers", []() -> int64_t { return blocking_transfers; });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&check_and_run_on_cpu>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  for (auto name : {"linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d", "scaled_dot_product_attention",
                    "lstm.input", "gru.input"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&cast_and_run<true>>());
  }
  for (auto name : {"layer_norm", "group_norm", "softmax.int", "log_softmax.int", "cross_entropy_loss", "mse_loss"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&cast_and_run<false>>());
  }
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", can_swap_data);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("_local_scalar_dense", item);
  library.impl("as_strided", as_strided);
  library.impl("resize_", resize);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  library.impl("record_stream", [](Tensor&, at::Stream) {});
  library.impl("_has_compatible_shallow_copy_type", can_swap_data);
  // These have a generic kernel that would be chosen over the fallback, and that does not serve this device.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&check_and_run_on_cpu>());
  }
}

TORCH_LIBRARY_IMPL(c10d, PrivateUse1, library) {
  for (auto name : {"send", "recv_", "reduce_", "broadcast_", "allreduce_", "allreduce_coalesced_", "allgather_",
                    "_allgather_base_", "allgather_into_tensor_coalesced_", "reduce_scatter_", "_reduce_scatter_base_",
                    "reduce_scatter_tensor_coalesced_", "gather_", "scatter_", "barrier"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_collective>());
  }
}
