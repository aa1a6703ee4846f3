#include <cuda_runtime.h>

#include "bindings/export.h"

namespace fastpatch::capture_binding {
namespace {

// The size of the graph that a stream is capturing, or 0.
int64_t captured_nodes(int64_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaGraph_t graph = nullptr;
  size_t count = 0;
  cudaError_t error = cudaStreamGetCaptureInfo(reinterpret_cast<cudaStream_t>(stream), &status, nullptr, &graph);
  if (error == cudaSuccess && status == cudaStreamCaptureStatusActive)
    error = cudaGraphGetNodes(graph, nullptr, &count);
  if (error != cudaSuccess) {
    cudaGetLastError();
    TVM_FFI_THROW(RuntimeError) << "fastpatch could not look at a capture: " << cudaGetErrorString(error);
  }
  return count;
}

}  // namespace
}  // namespace fastpatch::capture_binding

FASTPATCH_EXPORT(captured_nodes, fastpatch::capture_binding::captured_nodes);
