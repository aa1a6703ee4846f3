// Clusters of blocks, which write to each other's shared memory. Hopper and later.
#pragma once

#include "common/hopper.cuh"
#include "common/launch.cuh"

namespace fastpatch {

// After this, each block of the cluster may be sent to, at the barriers that it has initialised.
inline __device__ void open_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
          : "memory");
}

// Waits for all the cluster's threads, and makes what they have written visible.
inline __device__ void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

inline __device__ uint32_t address_in_block(int rank, const void* own) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(rank));
  return address;
}

// Reads 16 bytes from the place in that block's shared memory which `own` has in this one's.
inline __device__ Floats<4> load_from_block(int rank, const float* own) {
  Floats<4> x;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3])
               : "r"(address_in_block(rank, own)));
  return x;
}

// Stores 16 bytes at that block's `target`, and counts them at its `barrier`, for which the block must wait.
inline __device__ void send_to_block(int rank, void* target, const Floats<4>& x, TransactionBarrier& barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                   address_in_block(rank, target)),
               "r"(address_in_block(rank, &barrier)), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3])
               : "memory");
}

// Like launch_early_with_shared(). Clusters of more than one block need can_launch_early().
template <class... Params>
cudaError_t launch_clusters_early(void (*kernel)(Params...), unsigned grid, unsigned cluster, int block, size_t bytes,
                                  cudaStream_t stream, const Params&... params) {
  if (bytes > 32 * 1024) allow_all_shared(kernel);  // static shared memory counts too
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {cluster, 1, 1};
  const unsigned count = cluster > 1 ? 2 : can_launch_early();
  const cudaLaunchConfig_t config = {dim3(grid), dim3(block), bytes, stream, attributes, count};
  cudaLaunchKernelEx(&config, kernel, params...);
  return cudaGetLastError();
}

}  // namespace fastpatch
