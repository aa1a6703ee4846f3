// LoRA's first product, for all the adapters of a launch. The second is part of that launch's epilogue.
#pragma once

#include "kernels/linear/matvec_prologue.cuh"

namespace fastpatch {

constexpr int kDownWarps = 16;

// A block takes one row of x and one row of an adapter's `down`.
template <class T>
__global__ void __launch_bounds__(kDownWarps* kWarpSize)
    project_down_kernel(const __grid_constant__ MatvecParams p, const __grid_constant__ StageShape shape) {
#if __CUDA_ARCH__ >= 800
  constexpr int kThreads = kDownWarps * kWarpSize, kHeld = 4;
  extern __shared__ __align__(16) char shared[];
  __shared__ float scratch[kDownWarps];
  const int row = blockIdx.x % p.rows;
  int index = blockIdx.x / p.rows, layer = 0;
  while (index >= p.layers[layer].adapter.rank) index -= p.layers[layer++].adapter.rank;
  const MatvecAdapter& adapter = p.layers[layer].adapter;

  Floats<4> weights[kHeld];
  const auto for_held = [&](int start, auto visit) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) visit(i, start + (i * kThreads + threadIdx.x) * 4);
  };
  const auto fetch = [&](int start) {
    for_held(start, [&](int i, int input) {
      weights[i] = input < p.inputs ? load_floats<4>(adapter.down, int64_t(index) * p.inputs + input) : Floats<4>{};
    });
  };
  const Stage<T> stage(p, shape, {shared_address(shared)}, row);
  if (p.has_prologue()) stage.prepare();
  if (row == 0) {  // the epilogue waits for `up`, so each block asks for a share of it
    const int share = p.layers[layer].outputs * size_of(adapter.up.dtype);
    prefetch_lines(static_cast<const char*>(adapter.up.data) + int64_t(index) * share, share, threadIdx.x, kThreads);
  }
  fetch(0);
  await_earlier_kernels();
  if (p.has_prologue()) stage.fill(blockIdx.x < p.rows);
  const T* x = p.has_prologue() ? reinterpret_cast<const T*>(shared + StageShape::kSumBytes)
                                : static_cast<const T*>(p.x.data) + row * p.inputs;

  float sum = 0.f;
#pragma unroll 1
  for (int start = 0; start < p.inputs; start += kHeld * kThreads * 4) {
    Pack<T, 4> values[kHeld];
    for_held(start, [&](int i, int input) { values[i] = input < p.inputs ? load<4>(x + input) : Pack<T, 4>{}; });
    if (start) fetch(start);
    for_held(start, [&](int i, int) { add_elements(sum, widen(values[i]) * weights[i]); });
  }
  sum = Group<>{kThreads}.all_reduce(sum, Sum{}, scratch);
  if (threadIdx.x == 0) adapter.hidden[row * adapter.rank + index] = sum * adapter.scale;
#else
  __trap();
#endif
}

// Applies the norms, and fills every adapter's `hidden`.
inline cudaError_t project_down(const MatvecParams& p, cudaStream_t stream) {
  int ranks = 0;
  for (const MatvecLayer& layer : p.layers) ranks += layer.adapter.rank;
  const StageShape shape(p, 1, kDownWarps, 8, 0);
  return dispatch_float(p.x.dtype, [&](auto tag) {
    return launch_early_with_shared(project_down_kernel<typename decltype(tag)::type>, ranks * p.rows,
                                    kDownWarps * kWarpSize, p.has_prologue() ? shape.bytes : 0, stream, p, shape);
  });
}

}  // namespace fastpatch
