// What the stand-ins share: the log, the pretended GPU, and planted faults.
#pragma once

#include <cstddef>

// One line of this process's log: a kind of call, then key=value fields. log.py reads them.
void note(const char* format, ...) __attribute__((format(printf, 1, 2)));

// A stream, event or communicator: a number that no other one has.
void* new_handle();

void launch_kernel(const char* name, const void* stream);

// On a GPU that hangs, a call that waits for it, or for room in its queue, never returns.
void wait_for_gpu();

// True once a kernel has been launched whose name contains this environment variable's value.
// NCCL's error begins at the next `need_peers`: a lost peer stops no GPU that does not wait for it.
bool fault_began(const char* variable);
void need_peers();
constexpr char HANG[] = "NULL_CUDA_HANG_AT";
constexpr char NCCL_ERROR[] = "NULL_CUDA_NCCL_ERROR_AT";

int current_device();
int device_attribute(int attribute);
constexpr size_t DEVICE_BYTES = 85'017'493'504;  // an 80 GB H100's
size_t device_bytes_in_use();
