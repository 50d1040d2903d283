// Device memory is address space that nothing may touch, so a model of any size costs nothing.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#include "null.h"

namespace {

struct Region {
  size_t bytes;
  cudaMemoryType type;
};

std::mutex regions_lock;
auto& regions = *new std::map<const char*, Region>;  // never destroyed: torch frees at exit
std::atomic<size_t> in_use{0};

void* map_region(size_t bytes, cudaMemoryType type) {
  int access = type == cudaMemoryTypeHost ? PROT_READ | PROT_WRITE : PROT_NONE;
  void* start = mmap(nullptr, bytes + 1, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  std::lock_guard guard(regions_lock);
  regions[static_cast<char*>(start)] = {bytes, type};
  return start;
}

size_t unmap_region(void* start) {
  std::lock_guard guard(regions_lock);
  auto region = regions.extract(static_cast<char*>(start));
  if (!region) return 0;
  munmap(start, region.mapped().bytes + 1);
  return region.mapped().bytes;
}

cudaMemoryType type_of(const void* pointer) {
  auto address = static_cast<const char*>(pointer);
  std::lock_guard guard(regions_lock);
  auto after = regions.upper_bound(address);
  if (after == regions.begin()) return cudaMemoryTypeUnregistered;
  auto [start, region] = *std::prev(after);
  return address < start + region.bytes ? region.type : cudaMemoryTypeUnregistered;
}

bool take(size_t bytes) {
  if (in_use + bytes > DEVICE_BYTES) return false;
  note("allocate bytes=%zu in_use=%zu", bytes, in_use += bytes);
  return true;
}

}  // namespace

size_t device_bytes_in_use() { return in_use; }

extern "C" {

cudaError_t cudaMalloc(void** start, size_t bytes) {
  if (!take(bytes)) return cudaErrorMemoryAllocation;
  *start = map_region(bytes, cudaMemoryTypeDevice);
  return cudaSuccess;
}

cudaError_t cudaFree(void* start) {
  in_use -= unmap_region(start);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned) {
  note("pin bytes=%zu", bytes);
  *start = map_region(bytes, cudaMemoryTypeHost);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* start) {
  unmap_region(start);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = DEVICE_BYTES - in_use;
  *total = DEVICE_BYTES;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {type_of(pointer), current_device()};
  return cudaSuccess;
}

CUresult cuPointerGetAttribute(void* device_pointer, CUpointer_attribute, CUdeviceptr pointer) {
  *static_cast<CUdeviceptr*>(device_pointer) = pointer;  // all that Triton asks for
  return CUDA_SUCCESS;
}

// What is read from the device is zero. Large pinned buffers are that already, and stay untouched.
cudaError_t cudaMemcpyAsync(void* target, const void*, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  bool to_host = kind == cudaMemcpyDeviceToHost;
  const char* to = to_host ? "host" : kind == cudaMemcpyHostToDevice ? "device" : "same";
  note("copy stream=%zu to=%s bytes=%zu", reinterpret_cast<size_t>(stream), to, bytes);
  if (to_host && (bytes < 4096 || type_of(target) != cudaMemoryTypeHost)) memset(target, 0, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t stream) {
  launch_kernel("memset", stream);
  return cudaSuccess;
}

// Expandable segments: reserved addresses, and pages that are put behind them.
CUresult cuMemAddressReserve(CUdeviceptr* start, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  note("expandable_segment");
  *start = reinterpret_cast<CUdeviceptr>(map_region(bytes, cudaMemoryTypeDevice));
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* page, size_t bytes, const CUmemAllocationProp*,
                     unsigned long long) {
  *page = bytes;
  return take(bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle page) {
  in_use -= page;
  return CUDA_SUCCESS;
}
}
