// As many H100s as NULL_CUDA_GPUS says, and how programs find the driver's functions.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "null.h"

static thread_local int device = 0;

int current_device() { return device; }

int device_attribute(int attribute) {
  static const bool ada = getenv("NULL_CUDA_ADA");  // an RTX 4090's capability, and not an H100's
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return ada ? 8 : 9;
    case cudaDevAttrComputeCapabilityMinor: return ada ? 9 : 0;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxGridDimX: return 2'147'483'647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65'535;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65'536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
    case cudaDevAttrClockRate: return 1'980'000;
    case cudaDevAttrMemoryClockRate: return 2'619'000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    default: return 0;
  }
}

template <typename Target, typename Value>
static cudaError_t answer(Target* target, Value value) {
  *target = value;
  return cudaSuccess;
}

template <typename Target, typename Value>
static CUresult driver_answer(Target* target, Value value) {
  *target = value;
  return CUDA_SUCCESS;
}

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  const char* gpus = getenv("NULL_CUDA_GPUS");
  return answer(count, gpus ? atoi(gpus) : 1);
}

int nvmlInit() { return 0; }
int nvmlSystemGetDriverVersion(char* text, unsigned size) { return !snprintf(text, size, "null"); }
int nvmlDeviceGetCount_v2(int* count) { return cudaGetDeviceCount(count); }

cudaError_t cudaSetDevice(int index) { return answer(&device, index); }
cudaError_t cudaGetDevice(int* index) { return answer(index, device); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDA_VERSION); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return answer(value, device_attribute(attribute));
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int index) {
  snprintf(text, length, "0000:%02x:00.0", index);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* gpu, int) {
  *gpu = {};
  strcpy(gpu->name, "NVIDIA H100 (null runtime)");
  gpu->totalGlobalMem = DEVICE_BYTES;
  gpu->major = device_attribute(cudaDevAttrComputeCapabilityMajor);
  gpu->multiProcessorCount = device_attribute(cudaDevAttrMultiProcessorCount);
  gpu->warpSize = device_attribute(cudaDevAttrWarpSize);
  gpu->maxThreadsPerBlock = device_attribute(cudaDevAttrMaxThreadsPerBlock);
  gpu->maxThreadsDim[0] = gpu->maxThreadsDim[1] = gpu->maxThreadsPerBlock;
  gpu->maxThreadsDim[2] = 64;
  gpu->maxThreadsPerMultiProcessor = device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  gpu->maxBlocksPerMultiProcessor = 32;
  gpu->maxGridSize[0] = device_attribute(cudaDevAttrMaxGridDimX);
  gpu->maxGridSize[1] = gpu->maxGridSize[2] = device_attribute(cudaDevAttrMaxGridDimY);
  gpu->regsPerBlock = device_attribute(cudaDevAttrMaxRegistersPerBlock);
  gpu->regsPerMultiprocessor = gpu->regsPerBlock;
  gpu->sharedMemPerBlock = device_attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  gpu->sharedMemPerBlockOptin = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  gpu->sharedMemPerMultiprocessor = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  gpu->memoryBusWidth = device_attribute(cudaDevAttrGlobalMemoryBusWidth);
  gpu->l2CacheSize = 50 << 20;
  gpu->unifiedAddressing = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (found) *found = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

CUresult cuDriverGetVersion(int* version) { return driver_answer(version, CUDA_VERSION); }
CUresult cuDeviceGet(CUdevice* found, int index) { return driver_answer(found, index); }
CUresult cuCtxGetDevice(CUdevice* found) { return driver_answer(found, device); }
CUresult cuCtxGetCurrent(CUcontext* context) { return driver_answer(context, CUcontext(1)); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  return driver_answer(value, device_attribute(attribute));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  return driver_answer(active, 1);
}
}
