#include "null.h"

#include <dlfcn.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

static FILE* open_log() {
  const char* folder = getenv("NULL_CUDA_LOGS");
  if (!folder) return nullptr;
  FILE* log = fopen((std::string(folder) + "/" + std::to_string(getpid()) + ".log").c_str(), "w");
  if (log) setlinebuf(log);  // ranks end by _exit, which flushes nothing
  return log;
}

void note(const char* format, ...) {
  static FILE* log = open_log();
  if (!log) return;
  va_list fields;
  va_start(fields, format);
  flockfile(log);
  vfprintf(log, format, fields);
  fputc('\n', log);
  funlockfile(log);
  va_end(fields);
}

void* new_handle() {
  static std::atomic<uintptr_t> last{0x1000};
  return reinterpret_cast<void*>(last += 16);
}

static std::atomic<const char*> fault{nullptr};
static std::atomic<bool> peer_lost{false};

void launch_kernel(const char* name, const void* stream) {
  note("kernel stream=%zu name=%.240s", reinterpret_cast<size_t>(stream), name);
  static const char *hang_at = getenv(HANG), *error_at = getenv(NCCL_ERROR);
  if (hang_at && strstr(name, hang_at)) fault = HANG;
  if (error_at && strstr(name, error_at)) peer_lost = true;
}

void need_peers() {
  if (peer_lost) fault = NCCL_ERROR;
}

bool fault_began(const char* variable) { return fault && !strcmp(fault, variable); }

void wait_for_gpu() {
  while (fault) pause();
}

// Programs that look for the driver's device file find one.
extern "C" int stat64(const char* path, struct stat64* status) {
  static auto real = reinterpret_cast<decltype(&stat64)>(dlsym(RTLD_NEXT, "stat64"));
  return real(strcmp(path, "/dev/nvidiactl") ? path : "/dev/null", status);
}
