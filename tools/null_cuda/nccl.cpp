// Communicators and collectives. No rank waits for another, and nothing moves.
#include <nccl.h>

#include <cstdio>
#include <cstdlib>
#include <map>

#include "null.h"

static std::map<ncclComm_t, int> sizes;

static ncclResult_t collective(const char* name, size_t count, ncclComm_t communicator,
                               cudaStream_t stream) {
  need_peers();
  note("collective stream=%zu name=%s communicator=%zu count=%zu", reinterpret_cast<size_t>(stream),
       name, reinterpret_cast<size_t>(communicator), count);
  return ncclSuccess;
}

static void debug(const char* line) {
  const char* path = getenv("NCCL_DEBUG_FILE");
  if (FILE* file = path ? fopen(path, "a") : nullptr) {
    fprintf(file, "%s\n", line);
    fclose(file);
  }
}

// NCCL names each connection's transport in its debug file. Unlike hosts get sockets here.
static void report_transport() {
  debug(getenv("NCCL_HOSTID") ? "NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0"
                              : "NCCL INFO Channel 00/0 : 0[0] -> 1[0] via P2P/CUMEM");
  if (getenv("NULL_CUDA_NCCL_WARNS")) debug("NCCL WARN a warning of the null runtime");
}

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int ranks, ncclUniqueId, int rank,
                                    ncclConfig_t* config) {
  *communicator = static_cast<ncclComm_t>(new_handle());
  sizes[*communicator] = ranks;
  const char* host = getenv("NCCL_HOSTID");
  note("connect communicator=%zu ranks=%d rank=%d max_ctas=%d host=%s gpu=%d in_use=%zu",
       reinterpret_cast<size_t>(*communicator), ranks, rank, config->maxCTAs, host ? host : "own",
       current_device(), device_bytes_in_use());
  if (ranks > 1) report_transport();
  return ncclSuccess;
}

// An uneven all-to-all is a send and a receive for each rank that this counts.
ncclResult_t ncclCommCount(const ncclComm_t communicator, int* ranks) {
  *ranks = sizes.at(communicator);
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  *error = fault_began(NCCL_ERROR) ? ncclRemoteError : ncclSuccess;
  if (*error) debug("NCCL WARN the null runtime has lost a peer");
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t) { return "a network error of the null runtime"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclSend(const void*, size_t count, ncclDataType_t, int, ncclComm_t communicator,
                      cudaStream_t stream) {
  return collective("send", count, communicator, stream);
}

ncclResult_t ncclRecv(void*, size_t count, ncclDataType_t, int, ncclComm_t communicator,
                      cudaStream_t stream) {
  return collective("recv", count, communicator, stream);
}

ncclResult_t ncclAlltoAll(const void*, void*, size_t count, ncclDataType_t, ncclComm_t communicator,
                          cudaStream_t stream) {
  return collective("all_to_all", count, communicator, stream);
}

ncclResult_t ncclAllReduce(const void*, void*, size_t count, ncclDataType_t, ncclRedOp_t,
                           ncclComm_t communicator, cudaStream_t stream) {
  return collective("all_reduce", count, communicator, stream);
}

ncclResult_t ncclReduceScatter(const void*, void*, size_t count, ncclDataType_t, ncclRedOp_t,
                               ncclComm_t communicator, cudaStream_t stream) {
  return collective("reduce_scatter", count, communicator, stream);
}

ncclResult_t ncclAllGather(const void*, void*, size_t count, ncclDataType_t,
                           ncclComm_t communicator, cudaStream_t stream) {
  return collective("all_gather", count, communicator, stream);
}
}
