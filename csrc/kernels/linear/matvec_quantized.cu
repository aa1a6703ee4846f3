#include "kernels/linear/matvec_kernel.cuh"

namespace fastpatch {

cudaError_t matvec_quantized(const MatvecParams& p, cudaStream_t stream) {
  return dispatch_half(p.x.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    return p.element.bits() == 4 ? launch_matvec<PackedReader<T, 4>>(p, stream)
                                 : launch_matvec<PackedReader<T, 8>>(p, stream);
  });
}

}  // namespace fastpatch
