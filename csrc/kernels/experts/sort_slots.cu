// A block takes a group, and reads the whole index twice: to count the slots that come before, and to place its own.
// So no block waits for another, and the order is always the same.
#include "common/group.cuh"
#include "kernels/experts/grouped.h"

namespace fastpatch {
namespace {

constexpr int kWarps = kMaxBlockSize / kWarpSize, kInFlight = 8;

// Each warp reads a span of its own. Calls visit(slot, its group), with a group after all others past the span's end.
template <class Visitor>
__device__ void for_own_slots(const int64_t* index, const SlotGroups& groups, Visitor visit) {
  const int span = ceil_div(groups.slots, kMaxBlockSize) * kWarpSize, begin = threadIdx.x / kWarpSize * span;
  const int end = min(begin + span, groups.slots);
  for (int first = begin; first < end; first += kInFlight * kWarpSize) {
    const auto slot = [&](int i) { return first + i * kWarpSize + int(threadIdx.x % kWarpSize); };
    uint64_t experts[kInFlight];  // A negative one is out of range too.
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) experts[i] = index[min(slot(i), end - 1)];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      visit(slot(i), slot(i) < end ? int(min(experts[i], uint64_t(groups.experts))) : INT32_MAX);
  }
}

__global__ void __launch_bounds__(kMaxBlockSize) sort_slots_kernel(const int64_t* index, const SlotGroups groups) {
  __shared__ int scratch[2][kWarps];
  const int own = blockIdx.x, lane = threadIdx.x % kWarpSize;
  int earlier = 0, members = 0, total;
  await_earlier_kernels();
  for_own_slots(index, groups, [&](int, int group) { earlier += group < own, members += group == own; });
  const Group<> block{kMaxBlockSize};
  const int start = block.all_reduce(earlier, Sum{}, scratch[0]);
  int row = start + from_lane(block.inclusive_sum(members, false, total, scratch[1]) - members, 0);
  if (threadIdx.x == 0) groups.starts[own + 1] = start + total;
  if (threadIdx.x == 0 && own == 0) groups.starts[0] = 0;
  if (total == 0) return;
  for_own_slots(index, groups, [&](int slot, int group) {
    const unsigned lanes = __ballot_sync(~0u, group == own);
    if (group == own) groups.order[row + __popc(lanes & ((1u << lane) - 1))] = slot;
    row += __popc(lanes);
  });
}

}  // namespace

cudaError_t sort_slots(const int64_t* index, const SlotGroups& groups, cudaStream_t stream) {
  return launch_early(sort_slots_kernel, groups.experts + 1, kMaxBlockSize, stream, index, groups);
}

}  // namespace fastpatch
