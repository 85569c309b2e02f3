// A torch device whose memory is the host's. Each operation runs on the CPU, but as with CUDA, it refuses tensors of
// both devices, and NumPy cannot read its tensors.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <algorithm>
#include <mutex>

// In bytes. plugin.py reads and sets them.
struct Memory {
  int64_t total, limit, used, peak;
} memory = {80'000'000'000, 80'000'000'000, 0, 0};

namespace {

using namespace c10;
using at::Tensor;

const Device kDevice(kPrivateUse1, 0);

std::mutex counting;

// The device's storage owns a CPU storage with the same bytes, which count against its memory.
struct Owned {
  const Storage host;
  const int64_t bytes = host.nbytes();

  explicit Owned(const Storage& storage) : host(storage) {
    const std::lock_guard lock(counting);
    TORCH_CHECK_WITH(OutOfMemoryError, memory.used + bytes <= memory.limit, "The stand-in device is out of memory.");
    memory.peak = std::max(memory.peak, memory.used += bytes);
  }

  ~Owned() {
    const std::lock_guard lock(counting);
    memory.used -= bytes;
  }
};

Storage host_of(const Storage& storage) { return static_cast<Owned*>(storage.data_ptr().get_context())->host; }

DataPtr pointer_to(const Storage& host) {
  return DataPtr(host.mutable_data(), new Owned(host), [](void* each) { delete static_cast<Owned*>(each); }, kDevice);
}

struct : Allocator {
  DataPtr allocate(size_t bytes) override { return pointer_to(Storage({}, bytes, GetCPUAllocator(), true)); }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;

Tensor view_of(Storage storage, const Tensor& like, DispatchKey key) {
  Tensor view = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  return view;
}

// One operation's tensors on the device, each with its view on the host.
struct Call {
  std::vector<std::pair<Tensor, Tensor>> pairs;

  Tensor to_host(const Tensor& tensor) {
    if (!tensor.defined() || tensor.is_cpu()) return tensor;
    for (auto& [given, host] : pairs) {
      if (given.is_same(tensor)) return host;
    }
    return pairs.emplace_back(tensor, view_of(host_of(tensor.storage()), tensor, DispatchKey::CPU)).second;
  }

  Storage storage_for(const Storage& host) const {
    for (auto& [given, _] : pairs) {
      if (host_of(given.storage()).is_alias_of(host)) return given.storage();
    }
    return Storage({}, host.nbytes(), pointer_to(host), &allocator, true);
  }

  Tensor to_device(const Tensor& tensor) const {
    for (auto& [given, host] : pairs) {
      if (host.is_same(tensor)) return given;
    }
    return tensor.defined() ? view_of(storage_for(tensor.storage()), tensor, DispatchKey::PrivateUse1) : tensor;
  }

  // The operation may have resized its arguments, or given them another storage.
  void update_arguments() const {
    for (auto& [given, host] : pairs) {
      TensorImpl* own = given.unsafeGetTensorImpl();
      if (!host_of(given.storage()).is_alias_of(host.storage())) own->set_storage_keep_dtype(storage_for(host.storage()));
      if (given.storage().nbytes() != host.storage().nbytes()) {
        given.storage().set_data_ptr_noswap(pointer_to(host.storage()));
        given.storage().set_nbytes(host.storage().nbytes());
      }
      if (given.sizes() != host.sizes() || given.strides() != host.strides() ||
          given.storage_offset() != host.storage_offset()) {
        own->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      }
    }
  }
};

template <class Change>
void change_tensors(IValue& value, Change change) {
  if (value.isTensor()) value = change(value.toTensor());
  if (!value.isList()) return;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) {
    if (list.get(i).isTensor()) list.set(i, change(list.get(i).toTensor()));
  }
  value = list;
}

// A GPU adds up bf16 products in float32. Most CPUs only emulate them, up to 70 times as slowly as that.
bool is_bf16_product(const FunctionSchema& schema, const torch::jit::Stack& stack) {
  const bool is_product = schema.name() == "aten::mm" || schema.name() == "aten::bmm" || schema.name() == "aten::addmm";
  const auto is_bf16 = [](const IValue& each) { return !each.isTensor() || each.toTensor().scalar_type() == kBFloat16; };
  return is_product && schema.overload_name().empty() &&
         std::all_of(stack.end() - schema.arguments().size(), stack.end(), is_bf16);
}

void run_on_host(const OperatorHandle& operation, torch::jit::Stack* stack) {
  const FunctionSchema& schema = operation.schema();
  const size_t first = stack->size() - schema.arguments().size();
  const bool is_copy = schema.name() == "aten::copy_", is_download = is_copy && (*stack)[first].toTensor().is_cpu();
  const bool widens = is_bf16_product(schema, *stack);
  Call call;
  for (size_t i = first; i < stack->size(); ++i) {
    IValue& value = (*stack)[i];
    const Argument& argument = schema.arguments()[i - first];
    const bool may_be_on_host = is_copy || (argument.name() == "indices" && value.isList());
    TORCH_CHECK(!value.isGenerator(), "Expected a generator of the device in ", schema.name());
    if (value.isDevice()) value = Device(kCPU);
    if (value.isStorage()) value = host_of(value.toStorage());
    change_tensors(value, [&](const Tensor& each) {
      const bool is_number = each.defined() && !each.dim() && !argument.alias_info();
      TORCH_CHECK(!each.defined() || !each.is_cpu() || may_be_on_host || is_number,
                  "Expected all tensors to be on the same device in ", schema.name());
      return call.to_host(each);
    });
  }
  impl::ExcludeDispatchKeyGuard below_autograd(autograd_dispatch_keyset_with_ADInplaceOrView);
  const auto convert = [&](ScalarType type) {
    for (size_t i = first; i < stack->size() && widens; ++i) {
      change_tensors((*stack)[i], [&](const Tensor& each) { return each.to(type); });
    }
  };
  convert(kFloat);
  operation.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  convert(kBFloat16);
  call.update_arguments();
  for (size_t i = first; i < stack->size() && !is_download; ++i) {
    change_tensors((*stack)[i], [&](const Tensor& each) { return call.to_device(each); });
  }
}

struct OneStream : impl::NoOpDeviceGuardImpl<kPrivateUse1> {
  Device exchangeDevice(Device) const override { return kDevice; }
  Device getDevice() const override { return kDevice; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, kDevice); }
  Stream getDefaultStream(Device) const override { return getStream(kDevice); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(kDevice); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
};

}  // namespace

extern "C" void install() {
  SetAllocator(kPrivateUse1, &allocator);
  impl::DeviceGuardImplRegistrar(kPrivateUse1, new OneStream);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::PrivateUse1, __FILE__, __LINE__);
  for (const OperatorName& name : Dispatcher::singleton().getAllOpNames()) {
    const auto operation = Dispatcher::singleton().findSchema(name);
    if (!operation || !name.name.starts_with("aten::")) continue;
    // These have one kernel for all devices, which then looks for the device's own.
    const bool chooses = name.name == "aten::copy_" || name.name == "aten::convolution" ||
                         name.name == "aten::convolution_backward";
    if (chooses || (operation->hasKernelForDispatchKey(DispatchKey::CPU) &&
                    !operation->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd))) {
      library->impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
    }
  }
}
