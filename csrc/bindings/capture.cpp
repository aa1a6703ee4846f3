#include <cuda_runtime.h>

#include <memory>

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::capture_binding {
namespace {

void require_success(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  TVM_FFI_THROW(RuntimeError) << "fastpatch could not " << action << ": " << cudaGetErrorString(error);
}

cudaStream_t as_stream(int64_t handle) { return reinterpret_cast<cudaStream_t>(handle); }

// The size of the graph that a stream is capturing, or 0.
int64_t captured_nodes(int64_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaGraph_t graph = nullptr;
  size_t count = 0;
  require_success(cudaStreamGetCaptureInfo(as_stream(stream), &status, nullptr, &graph), "look at a capture");
  if (status == cudaStreamCaptureStatusActive)
    require_success(cudaGraphGetNodes(graph, nullptr, &count), "look at a capture");
  return count;
}

void begin_capture(int device, int64_t stream) {
  const tvm::ffi::CUDADeviceGuard guard(device);
  require_success(cudaStreamBeginCapture(as_stream(stream), cudaStreamCaptureModeThreadLocal), "begin a capture");
}

// Returns a function that owns the graph, and launches it on the stream that it is given.
tvm::ffi::Function end_capture(int device, int64_t stream) {
  const tvm::ffi::CUDADeviceGuard guard(device);
  cudaGraph_t graph = nullptr;
  require_success(cudaStreamEndCapture(as_stream(stream), &graph), "end a capture");
  cudaGraphExec_t made = nullptr;
  const cudaError_t error = cudaGraphInstantiateWithFlags(&made, graph, cudaGraphInstantiateFlagAutoFreeOnLaunch);
  cudaGraphDestroy(graph);
  require_success(error, "instantiate a graph");
  const std::shared_ptr<CUgraphExec_st> executable(made, cudaGraphExecDestroy);
  return tvm::ffi::Function::FromTyped([device, executable](int64_t stream) {
    const tvm::ffi::CUDADeviceGuard guard(device);
    require_success(cudaGraphLaunch(executable.get(), as_stream(stream)), "launch a graph");
  });
}

}  // namespace
}  // namespace fastpatch::capture_binding

FASTPATCH_EXPORT(captured_nodes, fastpatch::capture_binding::captured_nodes);
FASTPATCH_EXPORT(begin_capture, fastpatch::capture_binding::begin_capture);
FASTPATCH_EXPORT(end_capture, fastpatch::capture_binding::end_capture);
