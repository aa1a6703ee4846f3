#include "common/group.cuh"
#include "kernels/pointwise/any_floats.cuh"
#include "kernels/pointwise/chain.h"

namespace fastpatch {
namespace {

constexpr int kLeastBlock = 128, kLargestBlock = 512;

// A group of threads takes a row. All threads of a block take the same steps.
template <int kSlots>
__global__ void __launch_bounds__(kSlots == 3 ? kLargestBlock / 2 : kLargestBlock, kSlots)
    chain_kernel(const __grid_constant__ ChainParams p, int group_size) {
  __shared__ float scratch[2][scratch_size(kLargestBlock, 1)];
  const Group<> group{group_size};
  const int width = p.x.width;
  const unsigned row = blockIdx.x * group.tiles_per_block() + group.tile(), outer = row / p.sizes[2];
  const unsigned index[] = {outer / p.sizes[1], outer % p.sizes[1], row % p.sizes[2]};
  int columns[kSlots];
#pragma unroll
  for (int i = 0; i < kSlots; ++i) {
    const int column = (group.rank() + i * group_size) * kShareStep;
    columns[i] = index[0] < p.sizes[0] && column < width ? column : -1;
  }
  const auto start_in = [&](const ChainOperand& operand) {
    return index[0] * operand.strides[0] + index[1] * operand.strides[1] + index[2] * operand.strides[2];
  };
  const auto fetch = [&](ShareSlot(&share)[kSlots], const ChainOperand& operand) {
    int at[kSlots];
#pragma unroll
    for (int i = 0; i < kSlots; ++i) at[i] = columns[i];
    if (operand.width != width) {
#pragma unroll
      for (int i = 0; i < kSlots; ++i) at[i] %= operand.width;  // which leaves -1 as it is
    }
    load_share(share, operand.values, start_in(operand), at);
  };
  await_earlier_kernels();

  ShareSlot x[kSlots], other[kSlots];
  fetch(x, p.x);
  int next = 0;
#pragma unroll 1
  for (uint64_t steps = p.steps; steps; steps >>= kChainStepBits) {
    const ChainStep step = ChainStep(steps % (1 << kChainStepBits));
    if (step == ChainStep::kKeep) {
      store_share(x, p.kept.values, start_in(p.kept), columns);
#pragma unroll
      for (int i = 0; i < kSlots; ++i) x[i] = round_to(p.kept.values.dtype, x[i]);
      continue;
    }
    if (step == ChainStep::kLayerNorm || step == ChainStep::kRmsNorm) {
      float mean = 0.f;
      if (step == ChainStep::kLayerNorm) {
        mean = group.all_reduce(sum_of_share<false>(x, columns), Sum{}, scratch[0]) / width;
      }
      const float variance = group.all_reduce(sum_of_share<true>(x, columns, mean), Sum{}, scratch[1]) / width;
      const float factor = rsqrtf(variance + p.eps);
#pragma unroll
      for (int i = 0; i < kSlots; ++i) x[i] = (x[i] + -mean) * factor;
      continue;
    }
    fetch(other, p.operands[next++]);
    if (step == ChainStep::kAdd) {
#pragma unroll
      for (int i = 0; i < kSlots; ++i) x[i] = x[i] + other[i];
    } else if (step == ChainStep::kMultiply) {
#pragma unroll
      for (int i = 0; i < kSlots; ++i) x[i] = x[i] * other[i];
    } else if (step == ChainStep::kScale) {
#pragma unroll
      for (int i = 0; i < kSlots; ++i) x[i] = x[i] * other[i] + x[i];
    } else {
      const bool is_by_pair = step == ChainStep::kRotatePairs;
      const ChainOperand& table = p.operands[next++];
#pragma unroll
      for (int i = 0; i < kSlots; ++i) {
        ShareSlot sines[1];  // one at a time, which spares registers
        load_share(sines, table.values, start_in(table), {columns[i] % table.width});
#pragma unroll
        for (int even = 0, odd = 1; even < kShareStep; even += 2, odd += 2) {
          const float first = x[i][even], second = x[i][odd];
          x[i][even] = first * other[i][even] - second * (is_by_pair ? sines[0][odd] : sines[0][even]);
          x[i][odd] = second * (is_by_pair ? other[i][even] : other[i][odd]) + first * sines[0][odd];
        }
      }
    }
  }
  store_share(x, p.out.values, start_in(p.out), columns);
}

}  // namespace

cudaError_t chain(const ChainParams& p, cudaStream_t stream) {
  const int used = p.x.width / kShareStep;
  const auto group_for = [&](int slots) { return power_of_two_for(ceil_div(used, slots), kLargestBlock); };
  const int slots = 3 * group_for(3) < 2 * group_for(2) ? 3 : 2;  // whichever leaves fewer idle
  const int group_size = group_for(slots), block = std::max(group_size, kLeastBlock);
  const int64_t rows = int64_t(p.sizes[0]) * p.sizes[1] * p.sizes[2];
  return launch_early(slots == 3 ? chain_kernel<3> : chain_kernel<2>, grid_of(ceil_div(rows, block / group_size)),
                      block, stream, p, group_size);
}

}  // namespace fastpatch
