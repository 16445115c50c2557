// Simulated CUDA devices: their memory, streams and events, and the order between what runs on them.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <pybind11/chrono.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>
#include <set>
using at::Tensor; using c10::Device; using c10::DeviceIndex; using c10::Stream;
using Tensors = std::vector<Tensor>;
using Runs = std::vector<std::pair<int64_t, int64_t>>;
using Clock = std::map<int, int64_t>;  // for each stream, the last of its operations that is known to be done
#define LOCKED Lock guard
constexpr int64_t TAG = 1LL << 52;  // a device address is a host address with this bit, which no page has
constexpr int STREAMS = 256, POOL = 32;

struct Access { int64_t tick; bool writes; std::string what; Runs runs; };
struct Use { int stream; int64_t tick, size; std::string what; };  // of memory that has been freed
struct Block {
  int64_t size; int device, stream;
  std::vector<Use> earlier;  // torch's allocator may have given it that memory
  std::map<int, std::vector<Access>> accesses; std::set<int> recorded;
};
struct Upload { Tensor source, snapshot; int stream; int64_t tick; };
struct Download { Tensor target, values; int stream; int64_t tick; };  // the values come once the host has waited
struct State {
  std::recursive_mutex mutex;
  int count = 0;
  std::map<int64_t, Block> blocks;
  std::map<int64_t, int64_t> pinned;
  std::map<int, Clock> clocks;
  std::map<int, std::vector<Use>> freed;
  Clock host;
  std::map<int, int64_t> live, peak, turn;
  std::map<int, int64_t> most_allocated;  // by device
  std::vector<Upload> uploads;
  std::vector<Download> downloads;
  std::set<int> contexts;
  std::set<std::string> faults, operations;
  std::map<std::string, int64_t> counts;
};
static State& S = *new State;
// Copying or dropping a tensor may take the GIL, so no thread holds that while it waits for the lock.
struct Lock {
  Lock() {
    if (S.mutex.try_lock()) return;
    std::optional<py::gil_scoped_release> released;
    if (PyGILState_Check()) released.emplace();
    S.mutex.lock();
  }
  ~Lock() { S.mutex.unlock(); }
};
static thread_local int current = 0;
static thread_local int streams[64];

static int key(Stream s) { return s.device_index() * STREAMS + s.id(); }
static int stream_on(int device) { return device * STREAMS + streams[device]; }
static int index_of(Device d) {
  TORCH_CHECK(d.index() < S.count, "CUDA error: invalid device ordinal");
  return d.has_index() ? d.index() : current;
}
static void join(Clock& into, const Clock& from) { for (auto [s, t] : from) into[s] = std::max(into[s], t); }
static void host_waits(const Clock& clock, bool counted = true) {
  LOCKED;
  S.counts["host waits"] += counted;
  join(S.host, clock);
  for (size_t i = S.uploads.size(); i--;) {
    auto u = S.uploads[i];
    if (u.tick > S.host[u.stream]) continue;
    if (memcmp(u.source.const_data_ptr(), u.snapshot.const_data_ptr(), u.source.nbytes()))
      S.faults.insert("a pinned buffer changed before its copy to the GPU was known to be done");
    S.uploads.erase(S.uploads.begin() + i);
  }
  std::erase_if(S.downloads, [](Download& d) {
    if (d.tick > S.host[d.stream]) return false;
    memcpy(const_cast<void*>(d.target.const_data_ptr()), d.values.const_data_ptr(), d.target.nbytes());
    return true;
  });
}
static int64_t launch(int stream) { LOCKED; join(S.clocks[stream], S.host); return ++S.clocks[stream][stream]; }
static Block* block_at(int64_t address) {
  auto it = S.blocks.upper_bound(address);
  if (it == S.blocks.begin()) return nullptr;
  --it;
  return address < it->first + it->second.size ? &it->second : nullptr;
}
static bool meet(const Runs& a, const Runs& b) {
  for (size_t i = 0, j = 0; i < a.size() && j < b.size();) {
    if (a[i].second <= b[j].first) i++; else if (b[j].second <= a[i].first) j++; else return true;
  }
  return false;
}
static void touch(int stream, Runs runs, bool writes, const std::string& what) {
  LOCKED;
  Block* block = runs.empty() ? nullptr : block_at(runs[0].first);
  if (!block) return;
  Clock& clock = S.clocks[stream];
  for (auto& use : std::exchange(block->earlier, {}))
    if (use.size >= block->size && use.tick > clock[use.stream])
      S.faults.insert(what + " may get freed memory that " + use.what + " still uses on another stream");
  for (auto& [other, list] : block->accesses) {
    auto done = std::find_if(list.begin(), list.end(), [&](auto& a) { return a.tick > S.host[other]; });
    list.erase(list.begin(), done);
    if (other == stream) continue;
    for (auto a = list.rbegin(); a != list.rend() && a->tick > clock[other]; ++a)
      if ((writes || a->writes) && meet(runs, a->runs))
        S.faults.insert(c10::str("race: ", what, writes ? " writes" : " reads", " what ", a->what,
                                 a->writes ? " writes" : " reads", " on another stream"));
  }
  block->accesses[stream].push_back({clock[stream], writes, what, std::move(runs)});
}
static Runs runs_of(const Tensor& t) {
  if (!t.numel()) return {};
  int64_t size = t.element_size(), start = (int64_t)t.storage().data() + t.storage_offset() * size, length = size;
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (int d = 0; d < t.dim(); d++) if (t.size(d) > 1 && t.stride(d)) axes.push_back({t.stride(d) * size, t.size(d)});
  std::sort(axes.begin(), axes.end());
  size_t at = 0;
  for (; at < axes.size() && axes[at].first == length; at++) length *= axes[at].second;
  Runs runs{{start, start + length}};
  for (; at < axes.size(); at++)
    for (int64_t n = runs.size(), i = 1; i < axes[at].second; i++)
      for (int64_t j = 0; j < n; j++) runs.push_back({runs[j].first + i * axes[at].first, runs[j].second + i * axes[at].first});
  std::sort(runs.begin(), runs.end());
  return runs;
}

static int64_t bytes_on(int device, const std::map<int, int64_t>& by_stream) {
  int64_t sum = 0;
  for (auto [stream, n] : by_stream) sum += stream / STREAMS == device ? n : 0;
  return sum;
}
static void release(void* address) {
  LOCKED;
  auto it = S.blocks.find((int64_t)address);
  Block& block = it->second;
  for (auto& [other, list] : block.accesses)
    if (other != block.stream && !block.recorded.count(other) && !list.empty())
      S.freed[block.stream].push_back({other, list.back().tick, block.size, list.back().what});
  S.live[block.stream] -= block.size;
  S.blocks.erase(it);
  free((void*)((int64_t)address - TAG));
}
static struct DeviceMemory : c10::Allocator {
  c10::DataPtr allocate(size_t n) override {
    Device device(c10::kCUDA, current);
    { LOCKED; S.contexts.insert(current); }
    if (!n) return {nullptr, device};
    int64_t size = (n + 511) / 512 * 512;
    void* host = aligned_alloc(512, size);
    memset(host, 0xFF, std::min<int64_t>(size, 4 << 20));  // new memory holds NaNs
    LOCKED;
    int stream = stream_on(current);
    std::erase_if(S.freed[stream], [&](Use& u) { return u.tick <= std::max(S.host[u.stream], S.clocks[stream][u.stream]); });
    S.blocks[(int64_t)host + TAG] = {size, current, stream, S.freed[stream]};
    S.peak[stream] = std::max(S.peak[stream], S.live[stream] += size);
    S.most_allocated[current] = std::max(S.most_allocated[current], bytes_on(current, S.live));
    void* address = (void*)((int64_t)host + TAG);
    return {address, address, release, device};
  }
  void copy_data(void* to, const void* from, size_t n) const override { memcpy((char*)to - TAG, (char*)from - TAG, n); }
} device_memory;
static struct PinnedMemory : c10::Allocator {
  c10::DataPtr allocate(size_t n) override {
    void* p = aligned_alloc(512, (n + 512) / 512 * 512);
    LOCKED;
    if (S.contexts.empty()) S.contexts.insert(current);
    S.pinned[(int64_t)p] = n, S.counts["pinned buffers"]++;
    return {p, p, [](void* p) { LOCKED; S.pinned.erase((int64_t)p); free(p); }, Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }
} pinned_memory;
static bool is_pinned(const void* p) {
  LOCKED;
  auto it = S.pinned.upper_bound((int64_t)p);
  return it != S.pinned.begin() && (--it, (int64_t)p <= it->first + it->second);
}

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  Device getDevice() const override { return Device(c10::kCUDA, current); }
  Device exchangeDevice(Device d) const override { auto old = getDevice(); current = index_of(d); return old; }
  void setDevice(Device d) const override { LOCKED; S.contexts.insert(current = index_of(d)); }
  void uncheckedSetDevice(Device d) const noexcept override { current = d.index(); }
  Stream make(Device d, int id) const { return Stream(Stream::UNSAFE, Device(c10::kCUDA, index_of(d)), id); }
  Stream getStream(Device d) const override { return make(d, streams[index_of(d)]); }
  Stream getDefaultStream(Device d) const override { return make(d, 0); }
  Stream getStreamFromGlobalPool(Device d, bool high) const override {  // as torch's, each pool has 32, used in turn
    LOCKED;
    S.contexts.insert(index_of(d));
    return make(d, 1 + POOL * high + S.turn[2 * index_of(d) + high]++ % POOL);
  }
  Stream getNewStream(Device d, int priority) const override { return getStreamFromGlobalPool(d, priority < 0); }
  Stream exchangeStream(Stream s) const override { auto old = getStream(s.device()); streams[s.device_index()] = s.id(); return old; }
  void destroyEvent(void* e, DeviceIndex) const noexcept override { delete (Clock*)e; }
  void record(void** e, const Stream& s, DeviceIndex, c10::EventFlag) const override {
    LOCKED;
    if (!*e) *e = new Clock;
    S.contexts.insert(s.device_index());
    *(Clock*)*e = S.clocks[key(s)];
  }
  void block(void* e, const Stream& s) const override { LOCKED; if (e) join(S.clocks[key(s)], *(Clock*)e); }
  bool queryEvent(void* e) const override { if (e) host_waits(*(Clock*)e, false); return true; }
  void synchronizeEvent(void* e) const override { if (e) host_waits(*(Clock*)e); }
  bool queryStream(const Stream& s) const override { LOCKED; host_waits(S.clocks[key(s)], false); return true; }
  void synchronizeStream(const Stream& s) const override { LOCKED; host_waits(S.clocks[key(s)]); }
  void synchronizeDevice(DeviceIndex d) const override {
    LOCKED;
    Clock all;
    int device = d < 0 ? current : d;
    for (auto& [s, clock] : S.clocks) if (s / STREAMS == device) join(all, clock);
    S.contexts.insert(device), S.counts["device waits"]++;
    host_waits(all);
  }
  void recordDataPtrOnStream(const c10::DataPtr& p, const Stream& s) const override {
    LOCKED;
    if (auto* block = block_at((int64_t)p.get())) block->recorded.insert(key(s));
  }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 0; }
  DeviceIndex deviceCount() const noexcept override { return S.count; }
};
struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  int getNumGPUs() const override { return S.count; }
  DeviceIndex deviceCount() const override { return S.count; }
  DeviceIndex current_device() const override { return current; }
  DeviceIndex getCurrentDevice() const override { return current; }
  bool hasPrimaryContext(DeviceIndex d) const override { LOCKED; return S.contexts.count(d); }
  bool isPinnedPtr(const void* p) const override { return is_pinned(p); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return at::detail::getDefaultCPUGenerator(); }
};

static Tensor view_like(const Tensor& t, c10::Storage storage, const Tensor* base = nullptr) {
  c10::DispatchKeySet device(storage.device().is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA);
  Tensor view = base ? at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, std::move(storage), base->key_set(), t.dtype())
                     : at::detail::make_tensor<c10::TensorImpl>(std::move(storage), device, t.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  view._set_conj(t.is_conj()), view._set_neg(t.is_neg());
  return view;
}
static void* on_host(const c10::Storage& s) { return s.data() ? (char*)s.data() - TAG : nullptr; }
static c10::Storage shadow_of(const c10::Storage& s) {
  return {{}, s.nbytes(), c10::DataPtr(on_host(s), Device(c10::kCPU)), c10::GetAllocator(c10::kCPU), true};
}
static Tensor host_view(const Tensor& t) {
  if (!t.is_cuda()) return t;
  auto runs = runs_of(t);
  TORCH_CHECK(runs.empty() || runs.back().second - (int64_t)t.storage().data() <= (int64_t)t.storage().nbytes(),
              "CUDA error: an illegal memory access was encountered");
  return view_like(t, shadow_of(t.storage()));
}
static c10::DataPtr uploaded(const c10::Storage& from, int device) {
  c10::DeviceGuard guard(Device(c10::kCUDA, device));
  auto data = device_memory.allocate(from.nbytes());
  if (from.nbytes()) memcpy((char*)data.get() - TAG, from.data(), from.nbytes());
  return data;
}
static c10::IValue mapped(const c10::IValue& v, const std::function<Tensor(const Tensor&)>& f) {
  if (v.isTensor()) return v.toTensor().defined() ? c10::IValue(f(v.toTensor())) : v;
  if (!v.isTensorList() && !v.isOptionalTensorList()) return v;
  auto list = v.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, mapped(list.get(i), f));
  return list;
}

// Runs the CPU's kernel on the device's memory.
static void run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto& schema = op.schema();
  std::string name = schema.name().substr(6);
  size_t first = stack->size() - schema.arguments().size();
  struct Argument { Tensor real, shadow; bool writes; };
  std::vector<Argument> arguments;
  std::map<c10::StorageImpl*, std::pair<c10::Storage, c10::Storage>> storages;
  bool is_view = name == "resize_" || name == "_unsafe_view";
  for (auto& r : schema.returns()) is_view |= r.alias_info() && !r.alias_info()->isWrite();
  int device = -1;
  for (size_t i = first; i < stack->size(); i++) {
    auto& declared = schema.arguments()[i - first];
    bool writes = declared.alias_info() && declared.alias_info()->isWrite(), indexes = (*stack)[i].isOptionalTensorList();
    if ((*stack)[i].isDevice()) device = index_of((*stack)[i].toDevice()), (*stack)[i] = Device(c10::kCPU);
    (*stack)[i] = mapped((*stack)[i], [&](const Tensor& t) {
      bool fits = t.is_cuda() ? device < 0 || device == t.get_device() : indexes || (!t.dim() && !writes);
      TORCH_CHECK(fits, "Expected all tensors to be on the same device, but ", name, " got ", declared.name(), " on ", t.device());
      if (!t.is_cuda()) return t;
      device = t.get_device();
      if (!is_view) host_view(t);
      auto& pair = storages.try_emplace(t.storage().unsafeGetStorageImpl(), t.storage(), shadow_of(t.storage())).first->second;
      for (auto& a : arguments) if (a.real.is_same(t)) return a.writes |= writes, a.shadow;
      arguments.push_back({t, view_like(t, pair.second), writes});
      return arguments.back().shadow;
    });
  }
  device = device < 0 ? current : device;
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  for (auto& [_, pair] : storages)
    if (pair.second.data() != on_host(pair.first)) {  // an output has grown
      pair.first.set_data_ptr(uploaded(pair.second, device));
      pair.first.set_nbytes(pair.second.nbytes());
    }
  for (auto& a : arguments)
    if (a.writes && (a.real.sizes() != a.shadow.sizes() || a.real.strides() != a.shadow.strides()))
      a.real.unsafeGetTensorImpl()->set_sizes_and_strides(a.shadow.sizes(), a.shadow.strides(), a.shadow.storage_offset());
  for (size_t i = first; i < stack->size(); i++)
    (*stack)[i] = mapped((*stack)[i], [&](const Tensor& t) {
      for (auto& a : arguments) if (a.shadow.is_same(t)) return a.real;
      for (auto& a : arguments) if (a.shadow.is_alias_of(t)) return view_like(t, a.real.storage(), &a.real);
      Tensor made = view_like(t, {{}, t.storage().nbytes(), uploaded(t.storage(), device), &device_memory, true});
      arguments.push_back({made, t, true});
      return made;
    });
  if (is_view) return;
  LOCKED;
  int stream = stream_on(device);
  launch(stream), S.counts["kernels"]++;
  for (auto& a : arguments) {
    touch(stream, runs_of(a.real), a.writes, name);
    S.operations.insert(c10::str(name, " ", a.real.scalar_type()));
  }
  static const std::set<std::string> waiting{"_local_scalar_dense", "nonzero", "equal", "bincount", "masked_select", "_unique2"};
  if (waiting.count(name)) host_waits(S.clocks[stream]);
}
static Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  {
    c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    host_view(to).copy_(host_view(from));
  }
  if (!to.numel()) return to;
  LOCKED;
  int stream = stream_on((from.is_cuda() ? from : to).get_device()), other = to.is_cuda() ? stream_on(to.get_device()) : stream;
  join(S.clocks[stream], S.clocks[other]);
  int64_t tick = launch(stream);
  if (from.is_cuda()) touch(stream, runs_of(from), false, "copy_");
  if (to.is_cuda()) touch(stream, runs_of(to), true, "copy_");
  join(S.clocks[other], S.clocks[stream]);
  if (from.is_cuda() && to.is_cuda()) return S.counts["kernels"]++, to;
  S.counts[to.is_cuda() ? "bytes to GPU" : "bytes to host"] += to.nbytes();
  const Tensor& host = to.is_cuda() ? from : to;
  if (!non_blocking || (from.is_cuda() && !is_pinned(host.const_data_ptr()))) host_waits(S.clocks[stream]);
  else if (to.is_cuda() && is_pinned(host.const_data_ptr()) && host.is_contiguous())
    S.uploads.push_back({host, host.clone(), stream, tick});
  else if (from.is_cuda() && host.is_contiguous()) {
    S.downloads.push_back({host, host.clone(), stream, tick});
    memset(const_cast<void*>(host.const_data_ptr()), 0xFF, host.nbytes());
  }
  return to;
}
static Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                            std::optional<c10::Layout>, std::optional<Device> device, std::optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(Device(c10::kCUDA, index_of(device.value_or(c10::kCUDA))));
  return at::detail::empty_strided_generic(size, stride, &device_memory, c10::DispatchKeySet(c10::DispatchKey::CUDA), c10::dtype_or_default(dtype));
}
static Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                    std::optional<Device> device, std::optional<bool> pin, std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(Device(c10::kCUDA, index_of(device.value_or(c10::kCUDA))));
  return at::detail::empty_generic(size, &device_memory, c10::DispatchKeySet(c10::DispatchKey::CUDA), c10::dtype_or_default(dtype), format);
}
static Tensor& set_view(Tensor& t, c10::Storage storage, int64_t offset, c10::IntArrayRef size, c10::IntArrayRef stride) {
  TORCH_CHECK(storage.device() == t.device(), "Attempted to set the storage of a tensor to a storage on a different device");
  auto* impl = t.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage), impl->set_storage_offset(offset);
  stride.data() ? impl->set_sizes_and_strides(size, stride) : impl->set_sizes_contiguous(size);
  return t;
}
static Tensor& set_storage(Tensor& t, c10::Storage s) { return set_view(t, s, 0, {(int64_t)(s.nbytes() / t.element_size())}, {}); }
static Tensor& set_tensor(Tensor& t, const Tensor& s) { return set_view(t, s.storage(), s.storage_offset(), s.sizes(), s.strides()); }
static bool is_set_to(const Tensor& a, const Tensor& b) {
  return a.is_alias_of(b) && a.storage_offset() == b.storage_offset() && a.sizes() == b.sizes() && a.strides() == b.strides();
}
static void record_stream(Tensor& t, Stream s) { Guard().recordDataPtrOnStream(t.storage().data_ptr(), s); }

static void install(int count) {
  S.count = count;
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;  // torch has made its own already
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, &device_memory);
  auto& m = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  m.impl("copy_", copy), m.impl("empty.memory_format", empty), m.impl("empty_strided", empty_strided);
  m.impl("set_.source_Storage_storage_offset", set_view), m.impl("set_.source_Storage", set_storage);
  m.impl("set_.source_Tensor", set_tensor), m.impl("record_stream", record_stream), m.impl("is_set_to", is_set_to);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    if (name.name.rfind("aten::", 0) == 0 && op->hasKernelForDispatchKey(c10::DispatchKey::CPU) && !op->hasKernelForDispatchKey(c10::DispatchKey::CUDA))
      m.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run>());
  }
}

// torch takes no backend from Python, so these two hand every call to a Python object.
struct Held {
  py::object object;
  ~Held() { if (Py_IsInitialized() && !_Py_IsFinalizing()) { py::gil_scoped_acquire gil; object = {}; } else object.release(); }
  template <class R = void, class... A> R call(const char* name, A&&... a) {
    py::gil_scoped_acquire gil;
    return object.attr(name)(a...).template cast<R>();
  }
};
struct Work : c10d::Work {
  Held held;
  Tensors outputs;
  bool isCompleted() override { return held.call<bool>("is_completed"); }
  bool wait(std::chrono::milliseconds) override { held.call("wait"); return true; }
  void synchronize() override { wait({}); }
  Tensors result() override { return outputs; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait({});
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::create(c10::TensorType::get()));
    future->markCompleted(outputs);
    return future;
  }
};
using namespace c10d;
using Result = c10::intrusive_ptr<c10d::Work>;
using Lists = std::vector<Tensors>;
using Sizes = std::vector<int64_t>;
struct NoTimer : Timer {  // DDP needs one
  NoTimer(Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return {}; }
};
namespace c10d { C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, NoTimer) }
struct Nccl : Backend {
  Held held;
  using Backend::Backend;
  template <class... A> Result op(const char* name, Tensors in, Tensors out, A... rest) {
    py::gil_scoped_acquire gil;
    auto work = c10::make_intrusive<::Work>();
    work->held.object = held.object.attr("issue")(name, in, out, rest...), work->outputs = out;
    return work->held.object.is_none() ? nullptr : Result(work);
  }
  const std::string getBackendName() const override { return "nccl"; }
  bool supportsCoalescing() const override { return true; }
  void setTimeout(std::chrono::milliseconds t) override { held.call("set_timeout", t); }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return held.call<uint64_t>("sequence"); }
  void abort() override { held.call("abort"); }
  void shutdown() override { held.call("shutdown"); }
  void startCoalescing() override { held.call("start_batch"); }
  Result endCoalescing() override { return op("end_batch", {}, {}, true); }
  Result send(Tensors& t, int peer, int) override { return op("send", t, {}, true, peer); }
  Result recv(Tensors& t, int peer, int) override { return op("recv", {}, t, true, peer); }
  Result barrier(const BarrierOptions& o) override { return op("barrier", {}, {}, o.asyncOp, o.device_ids); }
  Result broadcast(Tensors& t, const BroadcastOptions& o) override { return op("broadcast", t, t, o.asyncOp, o.rootRank); }
  Result allreduce(Tensors& t, const AllreduceOptions& o) override { return op("reduce", t, t, o.asyncOp, (int)o.reduceOp.op_); }
  Result allreduce_coalesced(Tensors& t, const AllreduceCoalescedOptions& o) override { return op("reduce", t, t, o.asyncOp, (int)o.reduceOp.op_); }
  Result reduce(Tensors& t, const ReduceOptions& o) override { return op("reduce", t, o.rootRank == rank_ ? t : Tensors(), o.asyncOp, (int)o.reduceOp.op_); }
  Result allgather(Lists& out, Tensors& in, const AllgatherOptions& o) override { return op("gather", in, out[0], o.asyncOp); }
  Result gather(Lists& out, Tensors& in, const GatherOptions& o) override { return op("gather", in, out.empty() ? Tensors() : out[0], o.asyncOp); }
  Result scatter(Tensors& out, Lists& in, const ScatterOptions& o) override { return op("scatter", in.empty() ? Tensors() : in[0], out, o.asyncOp, o.rootRank); }
  Result _allgather_base(Tensor& out, Tensor& in, const AllgatherOptions& o) override { return op("gather_into", {in}, {out}, o.asyncOp); }
  Result allgather_into_tensor_coalesced(Tensors& out, Tensors& in, const AllgatherOptions& o) override { return op("gather_into", in, out, o.asyncOp); }
  Result _reduce_scatter_base(Tensor& out, Tensor& in, const ReduceScatterOptions& o) override { return op("reduce_scatter", {in}, {out}, o.asyncOp, (int)o.reduceOp.op_); }
  Result reduce_scatter_tensor_coalesced(Tensors& out, Tensors& in, const ReduceScatterOptions& o) override { return op("reduce_scatter", in, out, o.asyncOp, (int)o.reduceOp.op_); }
  Result alltoall_base(Tensor& out, Tensor& in, Sizes& received, Sizes& sent, const AllToAllOptions& o) override { return op("all_to_all", {in}, {out}, o.asyncOp, sent, received); }
};

PYBIND11_MODULE(simulated_cuda, m) {
  m.def("install", install);
  m.def("host_view", host_view);
  m.def("faults", [] { LOCKED; return S.faults; });
  m.def("counts", [] { LOCKED; return S.counts; });
  m.def("count", [](std::string what, int64_t n) { LOCKED; S.counts[what] += n; });
  m.def("contexts", [] { LOCKED; return S.contexts; });
  m.def("operations", [] { LOCKED; return S.operations; });
  m.def("exchange_device", [](int d) { return d < 0 ? -1 : std::exchange(current, d); });
  m.def("memory", [](int device, bool reserved) { LOCKED; return bytes_on(device, reserved ? S.peak : S.live); });
  m.def("most_allocated", [](int device) { LOCKED; return S.most_allocated[device]; });
  m.def("reset_most_allocated", [](int device) { LOCKED; S.most_allocated[device] = bytes_on(device, S.live); });
  m.def("make_context", [](int device) { LOCKED; S.contexts.insert(device); });
  m.def("empty_cache", [] { LOCKED; S.peak = S.live; });
  m.def("resize", [](const Tensor& t, size_t n) {
    c10::DeviceGuard guard(t.device());
    auto data = device_memory.allocate(n);
    if (size_t kept = std::min(n, t.storage().nbytes())) device_memory.copy_data(data.get(), t.storage().data(), kept);
    t.storage().set_data_ptr(std::move(data)), t.storage().set_nbytes(n);
  });
  m.def("launch", [](const Tensors& in, const Tensors& out, std::string what, int device) {
    LOCKED;
    launch(stream_on(device)), S.counts["kernels"]++;
    for (auto& t : in) touch(stream_on(device), runs_of(t), false, what);
    for (auto& t : out) touch(stream_on(device), runs_of(t), true, what);
  });
  m.def("touch", [](const Runs& runs, bool writes, std::string what) {  // returns whether the memory is this GPU's
    LOCKED;
    std::map<Block*, Runs> found;
    for (auto run : runs) {
      Block* block = block_at(run.first);
      if (!block || block != block_at(run.second - 1) || block->device != current)
        return S.faults.insert(what + (writes ? " writes" : " reads") + " outside its GPU's allocations"), false;
      found[block].push_back(run);
    }
    for (auto& [_, own] : found) touch(stream_on(current), own, writes, what);
    return true;
  });
  py::class_<Nccl, Backend, c10::intrusive_ptr<Nccl>>(m, "ProcessGroupNCCL")
      .def(py::init([](py::object store, int rank, int size, py::object options) {
        auto backend = c10::make_intrusive<Nccl>(rank, size);
        backend->held.object = py::type::of<Nccl>().attr("Rules")(store, rank, size, options);
        return backend;
      }));
}
