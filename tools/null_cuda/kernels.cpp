// Launches, by the runtime (torch's kernels) and by the driver (Triton's). Kernels do nothing.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>
#include <unordered_map>
#include <utility>

#include "null.h"

namespace {

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

thread_local Configuration pending;
thread_local cudaError_t last_error = cudaSuccess;

// torch's libraries fill this as they load, perhaps before this file's statics are ready.
auto& names() {
  static auto& table = *new std::unordered_map<const void*, const char*>;
  return table;
}

cudaError_t launch(const void* function, dim3 grid, cudaStream_t stream) {
  auto found = names().find(function);
  launch_kernel(found == names().end() ? "unknown" : found->second, stream);
  bool valid = grid.x && grid.y && grid.z && grid.y <= 65'535 && grid.z <= 65'535;
  return valid ? cudaSuccess : last_error = cudaErrorInvalidConfiguration;
}

}  // namespace

extern "C" {

// The calls that nvcc generates.
void** __cudaRegisterFatBinary(void*) { return static_cast<void**>(new_handle()); }

void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  names()[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t bytes, cudaStream_t stream) {
  pending = {grid, block, bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* bytes,
                                       cudaStream_t* stream) {
  *grid = pending.grid, *block = pending.block;
  *bytes = pending.shared_bytes, *stream = pending.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(void* kernel, dim3 grid, dim3, void**, size_t, cudaStream_t stream) {
  return launch(kernel, grid, stream);
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3, void**, size_t,
                             cudaStream_t stream) {
  return launch(function, grid, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void**) {
  return launch(function, config->gridDim, config->stream);
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t) { return "an error of the null runtime"; }
const char* cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  *module = static_cast<CUmodule>(new_handle());
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char* path) { return cuModuleLoadData(module, path); }

// A driver's function is its name.
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  *function = reinterpret_cast<CUfunction>(strdup(name));
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
           : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                                : 0;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, unsigned, CUstream stream, void**, void**) {
  launch_kernel(reinterpret_cast<const char*>(function), stream);
  if (fault_began(HANG)) wait_for_gpu();
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void**, void**) {
  return cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, config->hStream, nullptr, nullptr);
}
}
