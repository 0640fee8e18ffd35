// A `cuda` device for the CPU build of torch. Its tensors have CUDA's dispatch keys and live in host memory.
// An operator runs the CPU's kernel on aliases of its arguments, after the checks that CUDA would make.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

namespace {

using namespace c10;
using at::Tensor;

constexpr DeviceIndex kMostDevices = 8;
constexpr int kUnwritten = 0xff;  // NaN in every floating type, so that reading it shows

thread_local DeviceIndex thread_device = 0;  // a new thread starts on the first device
thread_local StreamId thread_streams[kMostDevices] = {};
std::atomic<long> launches = 0;
void (*wait_listener)(const char*) = nullptr;

void host_waits(const char* cause) {
  if (wait_listener) wait_listener(cause);
}

Device indexed(Device device) {
  return {kCUDA, device.has_index() ? device.index() : thread_device};
}

// Memory

void* unwritten(size_t bytes) {
  void* data = alloc_cpu(bytes);
  if (bytes) memset(data, kUnwritten, bytes);
  return data;
}

struct DeviceMemory : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* data = unwritten(bytes);
    return {data, data, free_cpu, Device(kCUDA, thread_device)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} device_memory;

struct PinnedMemory : DeviceMemory {
  static inline std::mutex lock;
  static inline auto& sizes = *new std::map<const char*, size_t>;  // outlives tensors that die at exit

  DataPtr allocate(size_t bytes) override {
    void* data = unwritten(bytes);
    std::lock_guard guard(lock);
    if (bytes) sizes[static_cast<char*>(data)] = bytes;
    return {data, data, release, Device(kCPU)};
  }
  static void release(void* data) {
    std::lock_guard guard(lock);
    sizes.erase(static_cast<char*>(data));
    free_cpu(data);
  }
  static bool holds(const void* data) {
    std::lock_guard guard(lock);
    auto address = static_cast<const char*>(data);
    auto after = sizes.upper_bound(address);
    return after != sizes.begin() && address < std::prev(after)->first + std::prev(after)->second;
  }
} pinned_memory;

// Devices, streams and events. All work is done at once, so these only keep names and report waits.

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kMostDevices; }
  Device getDevice() const override { return {kCUDA, thread_device}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { thread_device = indexed(device).index(); }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  static Stream stream(Device device, StreamId id) { return Stream(Stream::UNSAFE, indexed(device), id); }
  Stream getStream(Device device) const override {
    return stream(device, thread_streams[indexed(device).index()]);
  }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<StreamId> made = 0;
    return stream(device, ++made);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream next) const override {
    Stream before = getStream(next.device());
    thread_streams[next.device_index()] = next.id();
    return before;
  }

  void record(void** event, const Stream&, const DeviceIndex, const EventFlag) const override {
    *event = &launches;  // anything but null, which means "never recorded"
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override { host_waits("event"); }
  void synchronizeStream(const Stream&) const override { host_waits("stream"); }
  void synchronizeDevice(const DeviceIndex) const override { host_waits("device"); }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// Operators

Tensor tensor_over(Storage storage, const Tensor& like) {
  DispatchKeySet keys(storage.device().is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU);
  auto tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// Those whose result, or its shape, the host must know.
const std::set<std::string> kReadBack = {
    "aten::_local_scalar_dense", "aten::_unique2", "aten::bincount",      "aten::equal",
    "aten::masked_select",       "aten::nonzero",  "aten::repeat_interleave", "aten::unique_consecutive"};
const std::set<std::string> kIndexing = {"aten::index", "aten::_index_put_impl_"};

// One call of an operator: its arguments go to the host, and its results come back.
class Call {
 public:
  explicit Call(const FunctionSchema& schema)
      : name(schema.name()),
        copies(name == "aten::copy_"),
        allocates(name.starts_with("aten::empty")),
        touches_data(!is_view(schema) && !allocates && name != "aten::set_" && name != "aten::resize_") {}

  void report(ArrayRef<IValue> arguments) const {
    if (touches_data) launches++;
    if (kReadBack.contains(name)) host_waits(name.c_str());
    if (copies) report_copy(arguments[0].toTensor(), arguments[1].toTensor(), arguments[2].toBool());
  }

  IValue to_host(const IValue& value) {
    if (value.isTensor()) return tensor_to_host(value.toTensor());
    if (value.isStorage() && value.toStorage().device().is_cuda()) return host_storage(value.toStorage());
    if (value.isDevice() && value.toDevice().is_cuda()) {
      meet(indexed(value.toDevice()));
      return Device(kCPU);
    }
    if (!value.isList()) return value;
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) {
      if (list.get(i).isTensor()) list.set(i, element_to_host(list.get(i).toTensor()));
    }
    return list;
  }

  // The kernel may have resized or repointed what it was given.
  void follow_changes() {
    for (auto& [on_device, on_host] : storages) {
      if (on_host.data() != on_device.data()) hand_over(on_host, on_device);
    }
    for (auto& [on_device, on_host] : tensors) {
      auto* impl = on_device.unsafeGetTensorImpl();
      auto storage = device_storage(on_host.storage());
      if (!storage.is_alias_of(on_device.storage())) impl->set_storage_keep_dtype(storage);
      if (on_device.sizes() != on_host.sizes() || on_device.strides() != on_host.strides() ||
          on_device.storage_offset() != on_host.storage_offset()) {
        impl->set_sizes_and_strides(on_host.sizes(), on_host.strides(), on_host.storage_offset());
      }
    }
  }

  IValue to_device(const IValue& value) {
    if (value.isTensor()) return tensor_to_device(value.toTensor());
    if (!value.isTensorList()) return value;
    auto list = value.toTensorVector();
    for (auto& tensor : list) tensor = tensor_to_device(tensor);
    return list;
  }

 private:
  const std::string& name;
  const bool copies, allocates, touches_data;
  std::optional<Device> device;
  std::vector<std::pair<Storage, Storage>> storages;  // on the device, and its alias on the host
  std::vector<std::pair<Tensor, Tensor>> tensors;

  static bool is_view(const FunctionSchema& schema) {
    return !schema.returns().empty() && schema.returns()[0].alias_info() && !schema.is_mutable();
  }

  static void report_copy(const Tensor& to, const Tensor& from, bool non_blocking) {
    if (to.is_cuda() == from.is_cuda() || !to.numel()) return;
    const Tensor& on_host = to.is_cuda() ? from : to;
    if (!non_blocking || !PinnedMemory::holds(on_host.const_data_ptr())) {
      host_waits(to.is_cuda() ? "copy to the device" : "copy to the host");
    }
  }

  void meet(Device other) {
    TORCH_CHECK(copies || !device || *device == other, "Expected all tensors to be on the same device, but found ",
                *device, " and ", other, " in ", name);
    device = other;
  }

  Tensor tensor_to_host(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    if (!tensor.is_cuda()) {
      TORCH_CHECK(copies || tensor.dim() == 0,
                  "Expected all tensors to be on the same device, but found cuda and cpu in ", name);
      return tensor;
    }
    meet(tensor.device());
    TORCH_CHECK(!touches_data || !tensor.numel() || tensor.storage().nbytes(),
                "An illegal memory access was encountered: ", name, " was given freed storage");
    for (auto& [on_device, on_host] : tensors) {
      if (on_device.is_same(tensor)) return on_host;
    }
    return tensors.emplace_back(tensor, tensor_over(host_storage(tensor.storage()), tensor)).second;
  }

  // Indices may be on the host, at the price of a copy. A mask is counted before it is used.
  Tensor element_to_host(const Tensor& tensor) {
    if (tensor.defined() && kIndexing.contains(name)) {
      if (!tensor.is_cuda() || tensor.scalar_type() == kBool) host_waits(name.c_str());
      if (!tensor.is_cuda()) return tensor;
    }
    return tensor_to_host(tensor);
  }

  Tensor tensor_to_device(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    for (auto& [on_device, on_host] : tensors) {
      if (on_host.is_same(tensor)) return on_device;
    }
    if (copies) return tensor;
    const Storage& storage = tensor.storage();
    if (allocates && storage.nbytes()) memset(storage.mutable_data(), kUnwritten, storage.nbytes());
    return tensor_over(device_storage(storage), tensor);
  }

  Device place() const { return device.value_or(Device(kCUDA, thread_device)); }

  Storage host_storage(const Storage& storage) {
    for (auto& [on_device, on_host] : storages) {
      if (on_device.is_alias_of(storage)) return on_host;
    }
    Storage alias(Storage::use_byte_size_t(), storage.nbytes(), borrowed(storage), GetCPUAllocator(), true);
    return storages.emplace_back(storage, alias).second;
  }

  Storage device_storage(const Storage& storage) {
    for (auto& [on_device, on_host] : storages) {
      if (on_host.is_alias_of(storage)) return on_device;
    }
    Storage made(Storage::use_byte_size_t(), 0, DataPtr(nullptr, place()), &device_memory, true);
    hand_over(storage, made);
    return storages.emplace_back(made, storage).first;
  }

  // The device's storage becomes the owner of memory that a CPU kernel allocated.
  void hand_over(const Storage& on_host, const Storage& on_device) const {
    DataPtr data = on_host.set_data_ptr(borrowed(on_host));
    data.unsafe_set_device(place());
    on_device.set_data_ptr_noswap(std::move(data));
    on_device.set_nbytes(on_host.nbytes());
  }

  static DataPtr borrowed(const Storage& storage) { return {const_cast<void*>(storage.data()), Device(kCPU)}; }
};

void run_on_host(const OperatorHandle& op, torch::jit::Stack* stack) {
  const FunctionSchema& schema = op.schema();
  Call call(schema);
  call.report(torch::jit::last(*stack, schema.arguments().size()));
  for (auto it = stack->end() - schema.arguments().size(); it != stack->end(); ++it) *it = call.to_host(*it);
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  call.follow_changes();
  for (auto it = stack->end() - schema.returns().size(); it != stack->end(); ++it) *it = call.to_device(*it);
}

}  // namespace

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kMostDevices; }
  DeviceIndex getCurrentDevice() const override { return thread_device; }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::holds(data); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

// What device.py calls.
extern "C" {

void simulate_operator(const char* name) {
  static auto& library = *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  SetAllocator(kCUDA, &device_memory);
  library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

long count_launches(long more) {
  return launches += more;
}

void listen_to_waits(void (*listener)(const char*)) {
  wait_listener = listener;
}

void resize_storage(StorageImpl* storage, size_t bytes) {
  DataPtr data = device_memory.allocate(bytes);
  data.unsafe_set_device(storage->device());
  if (size_t kept = std::min(bytes, storage->nbytes())) memcpy(data.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(bytes);
}
}
