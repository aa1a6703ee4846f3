#include "kernels/linear/matvec_kernel.cuh"

namespace fastpatch {

cudaError_t matvec_transposed(const MatvecParams& p, cudaStream_t stream) {
  return dispatch_float(p.x.dtype,
                        [&](auto tag) { return launch_matvec<ColumnReader<typename decltype(tag)::type>>(p, stream); });
}

}  // namespace fastpatch
