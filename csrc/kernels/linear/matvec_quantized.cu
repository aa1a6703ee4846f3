#include "kernels/linear/matvec_kernel.cuh"

namespace fastpatch {

cudaError_t matvec_quantized(const MatvecParams& p, cudaStream_t stream) {
  return dispatch_half(p.x.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    return p.format == WeightFormat::kFourBit ? launch_matvec<FourBitReader<T>>(p, stream)
                                              : launch_matvec<EightBitReader<T>>(p, stream);
  });
}

}  // namespace fastpatch
