// A stand-in for NVIDIA's driver, which the real cuda-bindings loads. It checks the calls that ptq makes, and runs
// the kernels' own source under emulation.
#include "emulation.h"

#include "cuda/quantize_error.cu"
#include "cuda/search_vectors.cu"
#include "cuda/sweep.cu"

namespace {

enum Status { kSuccess = 0, kInvalidValue = 1, kInvalidDevice = 101, kInvalidImage = 200, kInvalidContext = 201,
              kInvalidHandle = 400, kNotFound = 500, kLaunchFailed = 719 };

constexpr size_t kStream = 0x5EED;  // serve.py passes this as torch's stream
int context, module;
thread_local int pushed;

struct Kernel {
  const char* name;
  unsigned threads;
  void (*run)(void* argument);
} kernels[] = {
    {"quantize_error", ptq::kThreads, [](void* job) { quantize_error(*static_cast<ptq::Launch*>(job)); }},
    {"sweep", ptq::kSweepThreads, [](void* job) { sweep(*static_cast<ptq::Sweep*>(job)); }},
    {"search_vectors", ptq::kVectorThreads, [](void* job) { search_vectors(*static_cast<ptq::VectorSearch*>(job)); }},
};

int capability() {
  const char* given = std::getenv("STAND_IN_CAPABILITY");
  return given ? std::atoi(given) : 90;
}

// A cubin, or PTX for a card that is no newer than this one.
bool can_load(const char* image) {
  const char* target = std::strstr(image, ".target sm_");
  return !std::strncmp(image, "\177ELF", 4) || (target && std::atoi(target + 11) <= capability());
}

int init(unsigned flags) { return flags ? kInvalidValue : kSuccess; }

int device_get(int* device, int ordinal) {
  *device = ordinal;
  return ordinal ? kInvalidDevice : kSuccess;
}

int device_attribute(int* value, int attribute, int) {
  *value = attribute == 75 ? capability() / 10 : capability() % 10;
  return attribute == 75 || attribute == 76 ? kSuccess : kInvalidValue;
}

int retain(void** handle, int) {
  *handle = &context;
  return kSuccess;
}

int push(void* handle) { return handle == &context && ++pushed == 1 ? kSuccess : kInvalidContext; }

int pop(void** handle) {
  *handle = &context;
  return --pushed ? kInvalidContext : kSuccess;
}

int load(void** handle, const void* image) {
  *handle = &module;
  return !pushed ? kInvalidContext : can_load(static_cast<const char*>(image)) ? kSuccess : kInvalidImage;
}

int get_function(void** handle, void* from, const char* name) {
  *handle = nullptr;
  for (Kernel& kernel : kernels) {
    if (!std::strcmp(name, kernel.name)) *handle = &kernel;
  }
  return from != &module ? kInvalidHandle : *handle ? kSuccess : kNotFound;
}

int launch(void* handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
           unsigned block_z, unsigned dynamic_bytes, size_t stream, void** parameters, void** extra) {
  if (!pushed) return kInvalidContext;
  const auto* kernel = static_cast<const Kernel*>(handle);
  if (kernel < kernels || kernel >= std::end(kernels) || stream != kStream) return kInvalidHandle;
  if (!grid_x || grid_y * grid_z * block_y * block_z != 1 || block_x != kernel->threads || dynamic_bytes || extra) {
    return kInvalidValue;
  }
  return emulation::launch(grid_x, block_x, [&] { kernel->run(parameters[0]); }) ? kSuccess : kLaunchFailed;
}

}  // namespace

extern "C" int cuGetProcAddress_v2(const char* name, void** address, int, unsigned long long, int*) {
  const struct {
    const char* name;
    void* address;
  } known[] = {{"cuInit", (void*)init},
               {"cuDeviceGet", (void*)device_get},
               {"cuDeviceGetAttribute", (void*)device_attribute},
               {"cuDevicePrimaryCtxRetain", (void*)retain},
               {"cuCtxPushCurrent", (void*)push},
               {"cuCtxPopCurrent", (void*)pop},
               {"cuModuleLoadData", (void*)load},
               {"cuModuleGetFunction", (void*)get_function},
               {"cuLaunchKernel", (void*)launch}};
  *address = nullptr;
  for (const auto& entry : known) {
    if (!std::strcmp(entry.name, name)) *address = entry.address;
  }
  return kSuccess;
}
