// A product of half types on cuBLASLt. A launch list can hold it, as it cannot hold a call of torch's.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

// out[rows, columns] = a[rows, depth] b[depth, columns], plus a bias or an addend. All start on 16 bytes.
struct MatmulShape {
  int64_t rows, columns, depth;
  int64_t a_stride, b_stride;  // between rows, or between columns if it is transposed
  int64_t a_is_transposed, b_is_transposed, has_bias;
  DType dtype, out_dtype;  // The bias and the addend have that of `out`.
};

struct MatmulOperands {
  const void *a, *b, *bias, *addend;
  void *out, *workspace;
};

// Whether this process has loaded a cuBLASLt that we know, as torch's wheels do.
bool has_cublas();

// The bytes of workspace that the product needs on the current GPU, or -1 if cuBLASLt has no kernel for it.
int64_t matmul_workspace(const MatmulShape& shape);

cudaError_t matmul(const MatmulShape& shape, const MatmulOperands& operands, cudaStream_t stream);

}  // namespace fastpatch
