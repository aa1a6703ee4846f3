// How a warp reads a tile of an expert's outputs, and the rows of x that chose it.
//
// The weight is mma's first operand. Lane 4g + t has its share of the rows g and g + 8, and of x's row g. Its inputs
// are not those that mma expects there, but x is permuted alike. A reader keeps kSteps steps of weights in flight, and
// kValueSteps of x. Past the end of a row, x is zero.
#pragma once

#include "kernels/linear/experts_epilogue.cuh"
#include "kernels/linear/tile_product.cuh"

namespace fastpatch {

constexpr int kSteps = 4;

// Zeros unless `wanted`.
inline __device__ Words stream_weights(bool wanted, const void* source) {
  Words bits = {};
  load_weights(bits, wanted, source);
  return bits;
}

// For readers whose lanes each take this many neighbouring inputs of a step.
template <class T, int kLaneInputs, int kInFlight>
struct LaneValues {
  static constexpr int kWidth = 16, kStep = 4 * kLaneInputs, kValueSteps = kInFlight, kTableBytes = 0, kWarpBytes = 0;
  static constexpr float kSumScale = 1.f;  // what output_scale() gives for any weight that may have a bias

  const int g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
  const T* x;
  int x_end;
  Words values[kValueSteps][kLaneInputs / 8];

  // Takes kTableBytes of shared memory, and kWarpBytes for each warp. If it has a table, a barrier must follow.
  __device__ void prepare(const StoredExperts&, Shared) {}
  // For what the steps of a run share.
  __device__ void fetch_run(const StoredExperts&, int) {}
  __device__ void unpack_run(const StoredExperts&) {}

  // The tile's column that sums[i][2 * half] and the next are for.
  __device__ int column(int, int half) const { return g + 8 * half; }
  __device__ float output_scale(const StoredExperts&, int) const { return 1.f; }

  // `inputs` is zero for a lane that has no row.
  __device__ void aim_values(const T* row, int inputs) { x = row + kLaneInputs * t, x_end = inputs - kLaneInputs * t; }

  __device__ void fetch_values(int slot, int input) {
#pragma unroll
    for (int i = 0; i < kLaneInputs / 8; ++i)
      values[slot][i] = bit_cast<Words>(load_if<8>(input < x_end, x + input + 8 * i));
  }
};

template <class T, ExpertLayout kLayout>
struct ExpertReader;

template <class T>
struct ExpertReader<T, ExpertLayout::kRows> : LaneValues<T, 8, kSteps> {
  static constexpr int kResidentWarps = 24;  // on a multiprocessor, as its registers allow

  int offset, second_row;  // of this lane's first row in an expert, and of its second from there
  int lane_end, end;       // of the inputs; zero for a lane past the last output, and then for no expert too
  const T* weight;
  Words weights[kSteps][2];

  __device__ ExpertReader(const StoredExperts& e, const ExpertTile& tile) {
    const int output = tile.output(this->g);
    offset = output * e.inputs + 8 * this->t;
    second_row = max(tile.output(this->g + 8) - output, 0) * e.inputs;
    lane_end = output < 0 ? 0 : e.inputs - 8 * this->t;
    asm volatile("" : "+r"(offset), "+r"(second_row), "+r"(lane_end));  // or the compiler puts this after the wait
  }

  // `expert` is -1 where it is out of range.
  __device__ void aim(const StoredExperts& e, int expert) {
    weight = static_cast<const T*>(e.weight.data) + int64_t(expert) * (e.outputs * e.inputs) + offset;
    end = expert < 0 ? 0 : lane_end;
  }

  __device__ void fetch_weights(const StoredExperts&, int step, int input) {
    weights[step][0] = stream_weights(input < end, weight + input);
    weights[step][1] = stream_weights(input < end, weight + input + second_row);
  }

  __device__ void multiply(const StoredExperts&, int step, float (&sums)[1][4]) const {
    const Words &low = weights[step][0], &high = weights[step][1];
#pragma unroll
    for (int word = 0; word < 4; word += 2) {
      const uint32_t a[4] = {low[word], high[word], low[word + 1], high[word + 1]};
      mma<T>(sums[0], a, &this->values[step][0][word]);
    }
  }
};

// A lane loads eight outputs of the inputs g and g + 8, and the warp transposes them.
template <class T>
struct ExpertReader<T, ExpertLayout::kColumns> {
  static constexpr int kWidth = 32, kStep = 16, kValueSteps = kSteps, kTableBytes = 0, kWarpBytes = 0,
                       kResidentWarps = 24;
  static constexpr float kSumScale = 1.f;

  const int g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
  int offset, lane_end, end, x_end;
  const T *weight, *x;
  Words weights[kSteps][2];
  Pack<uint32_t, 2> values[kSteps];

  __device__ ExpertReader(const StoredExperts& e, const ExpertTile& tile) {
    const int output = tile.output(8 * t);
    offset = g * e.outputs + output, lane_end = output < 0 ? 0 : e.inputs;
    asm volatile("" : "+r"(offset), "+r"(lane_end));
  }

  __device__ void prepare(const StoredExperts&, Shared) {}
  __device__ void fetch_run(const StoredExperts&, int) {}
  __device__ void unpack_run(const StoredExperts&) {}
  __device__ int column(int i, int half) const { return g / 2 * 8 + 4 * i + 2 * half + g % 2; }
  __device__ float output_scale(const StoredExperts&, int) const { return 1.f; }
  __device__ void aim_values(const T* row, int inputs) { x = row + 2 * t, x_end = inputs; }

  __device__ void aim(const StoredExperts& e, int expert) {
    weight = static_cast<const T*>(e.weight.data) + int64_t(expert) * (e.outputs * e.inputs) + offset;
    end = expert < 0 ? 0 : lane_end;
  }

  __device__ void fetch_weights(const StoredExperts& e, int step, int input) {
    weights[step][0] = stream_weights(input < end, weight + input * e.outputs);
    weights[step][1] = stream_weights(input + 8 < end, weight + (input + 8) * e.outputs);
  }

  __device__ void fetch_values(int slot, int input) {
    const uint32_t* words = reinterpret_cast<const uint32_t*>(x + input);
    values[slot] = {input < x_end ? words[0] : 0, input + 8 < x_end ? words[4] : 0};
  }

  __device__ void multiply(const StoredExperts&, int step, float (&sums)[2][4]) const {
    const Words &low = weights[step][0], &high = weights[step][1];
#pragma unroll
    for (int word = 0; word < 4; word += 2) {
      const uint32_t a[4] = {transpose_matrix(low[word]), transpose_matrix(low[word + 1]), transpose_matrix(high[word]),
                             transpose_matrix(high[word + 1])};
      mma<T>(sums[word / 2], a, &values[step][0]);
    }
  }
};

// A lane's 16 bytes of a row have one scale, which at 8 bits is its neighbour's too: those two fetch half of a run's
// scales each. A lane with no weights reads the scales of the first row, where x is zero or the sum is never stored.
template <class T, int kBits>
struct PackedExpertReader : LaneValues<T, 128 / kBits, 2> {
  static constexpr int kLaneInputs = 128 / kBits, kTableBytes = ByteTable<T, kBits>::kBytes, kResidentWarps = 16;
  static constexpr int kOwnScales = kBits == 8 ? kSteps / 2 : kSteps;

  ByteTable<T, kBits> table;
  int outputs[2], end;
  const char* rows[2];
  Words weights[kSteps][2] = {};  // Past the end of a row they keep older weights, where x is zero.
  LaneScales<T, kBits, kOwnScales> scales;
  uint32_t scalings[2][kOwnScales];

  __device__ PackedExpertReader(const StoredExperts&, const ExpertTile& tile)
      : outputs{tile.output(this->g), tile.output(this->g + 8)} {}

  __device__ void prepare(const StoredExperts& e, Shared shared) { table.fill(e.element, shared, blockDim.x); }
  __device__ float output_scale(const StoredExperts& e, int half) const {
    return scales.rows[half].output_scale(e.weight);
  }

  __device__ void aim(const StoredExperts& e, int expert) {
    end = expert < 0 || outputs[0] < 0 ? 0 : e.inputs - kLaneInputs * this->t;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const unsigned row = max(expert, 0) * e.outputs + max(outputs[side], 0);
      rows[side] = static_cast<const char*>(e.weight.data) + uint64_t(row) * (e.inputs / 8 * kBits) + 16 * this->t;
      scales.rows[side].aim(e.weight, row);
    }
  }

  __device__ void fetch_run(const StoredExperts& e, int run) {
    const int first = run + kLaneInputs * this->t + (kBits == 8 ? this->t % 2 * kOwnScales * this->kStep : 0);
    scales.fetch(e.weight, weight_of(e), [&](int step) { return min(first + step * this->kStep, e.inputs - 1); });
  }

  __device__ void unpack_run(const StoredExperts& e) {
    scales.unpack(scalings, e.weight, weight_of(e), [&](int) { return NestedCode::of(e.weight); });
  }

  __device__ void fetch_weights(const StoredExperts&, int step, int input) {
#pragma unroll
    for (int side = 0; side < 2; ++side)
      load_weights(weights[step][side], input < end, rows[side] + unsigned(input) * kBits / 8);
  }

  __device__ void multiply(const StoredExperts&, int step, float (&sums)[1][4]) const {
    uint32_t own[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      own[side] = scalings[side][step % kOwnScales];
      if (kBits == 8) own[side] = __shfl_sync(~0u, own[side], step / kOwnScales, 2);
    }
#pragma unroll
    for (int pair = 0; pair < kLaneInputs / 2; pair += 2) {
      uint32_t a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int byte = (pair + i / 2) * kBits / 4;
        a[i] = scaled_pair<T>(table.pair_at(weights[step][i % 2][byte / 4], byte % 4), own[i % 2]);
      }
      mma<T>(sums[0], a, &this->values[step % 2][pair / 4][pair % 4]);
    }
  }

  static __device__ auto weight_of(const StoredExperts& e) {
    return [&](int) -> const PackedWeight& { return e.weight; };
  }
};

template <class T>
struct ExpertReader<T, ExpertLayout::kEightBit> : PackedExpertReader<T, 8> {
  using PackedExpertReader<T, 8>::PackedExpertReader;
};

template <class T>
struct ExpertReader<T, ExpertLayout::kFourBit> : PackedExpertReader<T, 4> {
  using PackedExpertReader<T, 4>::PackedExpertReader;
};

// Unpacking takes about as long as loading, so the weights arrive in shared memory meanwhile. From there each lane
// takes the words of 32 neighbouring inputs, which have one scale.
template <class T>
struct ExpertReader<T, ExpertLayout::kSwizzled> : LaneValues<T, 32, 2> {
  static constexpr int kResidentWarps = 16, kStepBytes = 1024, kWarpBytes = kSteps * kStepBytes;
  static constexpr float kSumScale = Swizzle::kOutputScale;

  int first_output, end;
  Shared stages;  // Past the end of a row they keep other bytes, all of which are finite weights, and x is zero.
  const char* source;
  const uint8_t* row_scales;
  uint32_t scales[kSteps][2], factors[kSteps][2];

  __device__ ExpertReader(const StoredExperts&, const ExpertTile& tile) : first_output(tile.output(0)) {}

  __device__ void prepare(const StoredExperts&, Shared shared) {
    stages = shared + threadIdx.x / kWarpSize * kWarpBytes;
  }
  __device__ float output_scale(const StoredExperts&, int) const { return kSumScale; }

  // Of the words that mma's lane 4g + owner has of a step's early or late half. Half a warp's reads do not conflict.
  __device__ Shared place(int half, int owner) const {
    return stages + (512 * half + 64 * this->g + 16 * (owner ^ (half + (this->g & 2))));
  }

  __device__ void aim(const StoredExperts& e, int expert) {
    const int64_t row = expert * e.outputs + first_output;
    end = expert < 0 || first_output < 0 ? 0 : e.inputs;
    source =
        static_cast<const char*>(e.weight.data) + row * (e.inputs / 2) + Swizzle::offset(e.inputs, this->g, this->t);
    row_scales = e.weight.scale_bytes + (row + this->g) * (e.inputs / 32) + this->t;
  }

  __device__ void fetch_run(const StoredExperts& e, int run) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const uint8_t* first = row_scales + (unsigned(run) / 32 + side * (e.inputs / 4));
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        scales[step][side] = run + step * this->kStep + 32 * this->t < end ? first[4 * step] : 0;
    }
  }

  __device__ void unpack_run(const StoredExperts&) {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) factors[i / 2][i % 2] = Swizzle::factor(scales[i / 2][i % 2]);
  }

  __device__ void fetch_weights(const StoredExperts&, int step, int input) {
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (input + 64 * half < end)
        copy_to_stage(place(half, this->t) + step * kStepBytes, source + 2 * input + 128 * half, true);
    }
    commit_copies();
  }

  __device__ void multiply(const StoredExperts&, int step, float (&sums)[1][4]) const {
    wait_for_commits<kSteps - 1>();
    __syncwarp();
    const auto& x = this->values[step % 2];
    float others[4] = {};  // Two chains of products wait half as long for each other.
#pragma unroll
    for (int owner = 0; owner < 4; ++owner) {
      const auto words =
          (place(this->t / 2, owner) + (step * kStepBytes + this->t % 2 * 8)).template read<2, uint32_t>();
#pragma unroll
      for (int word = 0; word < 2; ++word) {
        const uint32_t b[2] = {x[2 * word][owner], x[2 * word + 1][owner]};
        uint32_t a[4];
        Swizzle::unpack(words[word], factors[step], a);
        mma<T>(word ? others : sums[0], a, b);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[0][i] += others[i];
  }
};

}  // namespace fastpatch
