// Launching, and the order between kernels that overlap.
//
// From sm_90 a kernel may start while the one ahead of it still runs. Every kernel waits for that one before it ends,
// so that completion stays transitive. A call's first kernel waits before it touches memory and before it lets the
// next start: the call's arguments are therefore complete for all the later ones, which wait only for scratch.
#pragma once
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/api.h"

namespace moe {

__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// A kernel that needs nothing from the previous one lets only this block wait for it, so that the others free their
// SMs.
__device__ inline bool is_first_block() { return (blockIdx.x | blockIdx.y | blockIdx.z) == 0; }

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
}

struct Grid {
  dim3 blocks;
  unsigned cluster;  // blocks that run together, and reach each other's shared memory

  template <class Blocks>
  Grid(Blocks blocks, unsigned cluster = 1) : blocks(blocks), cluster(cluster) {}
};

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, dim3 block, int shared_bytes, Stream stream,
            const Arguments&... arguments) {
  cudaLaunchAttribute options[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                   {cudaLaunchAttributeClusterDimension}};
  options[0].val.programmaticStreamSerializationAllowed = stream.uses_pdl;
  options[1].val.clusterDim = {grid.cluster, 1, 1};
  const unsigned used = grid.cluster > 1 ? 2 : stream.uses_pdl;
  const cudaLaunchConfig_t config{grid.blocks, block, size_t(shared_bytes), stream.handle, options, used};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace moe
