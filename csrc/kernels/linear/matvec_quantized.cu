#include "kernels/linear/matvec_kernel.cuh"

namespace fastpatch {

// Rows that cannot be staged are for matvec_tiled().
cudaError_t matvec_quantized(const MatvecParams& p, cudaStream_t stream) {
  return dispatch_half(p.x.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    return with_scale_type(p.layers[0].weight, [&](auto type) {
      using Type = decltype(type);
      constexpr MatvecInput kInput = MatvecInput::kStaged;
      if (!matvec_stages(p)) return cudaErrorInvalidValue;
      if (p.element.bits() == 4) return launch_matvec_block<MatvecBlock<PackedReader<T, 4, Type>, kInput>>(p, stream);
      if constexpr (std::is_same_v<Type, NestedScale>) {
        return cudaErrorInvalidValue;
      } else {
        return launch_matvec_block<MatvecBlock<PackedReader<T, 8, Type>, kInput>>(p, stream);
      }
    });
  });
}

}  // namespace fastpatch
