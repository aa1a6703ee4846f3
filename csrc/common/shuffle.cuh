// Warp shuffles of any value that is made of 32-bit words. Every lane of the warp must take part.
#pragma once

#include <cstring>
#include <type_traits>

namespace fastpatch {

// Recursion, not a loop: a loop is unrolled late, which changes how the kernels around it are optimised.
template <int kWord = 0, int kWords, class Shuffle>
__device__ __forceinline__ void shuffle_words(int (&words)[kWords], const Shuffle& shuffle) {
  words[kWord] = shuffle(words[kWord]);
  if constexpr (kWord + 1 < kWords) shuffle_words<kWord + 1>(words, shuffle);
}

template <class T, class Shuffle>
__device__ __forceinline__ T shuffled(T value, const Shuffle& shuffle) {
  if constexpr (std::is_arithmetic_v<T>) {
    return shuffle(value);
  } else {
    int words[sizeof(T) / sizeof(int)];
    memcpy(words, &value, sizeof(T));
    shuffle_words(words, shuffle);
    memcpy(&value, words, sizeof(T));
    return value;
  }
}

template <class T>
__device__ __forceinline__ T from_lane(const T& value, unsigned source) {
  return shuffled(value, [=](auto word) { return __shfl_sync(~0u, word, source); });
}

template <class T>
__device__ __forceinline__ T from_lane_xor(const T& value, unsigned offset) {
  return shuffled(value, [=](auto word) { return __shfl_xor_sync(~0u, word, offset); });
}

}  // namespace fastpatch
