// We use the cuBLASLt that torch has loaded, so the build needs neither that library nor its headers.
#include <dlfcn.h>
#include <library_types.h>

#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "kernels/linear/matmul.h"

namespace fastpatch {
namespace {

// What we use of the interface, which is the same in versions 12 and 13. Each function returns 0 for success.
using Object = void*;
enum { kComputeInFloat32 = 68, kBiasEpilogue = 4, kSplitSumsInComputeType = 2 };
enum DescriptionAttribute { kTransposeA = 3, kTransposeB = 4, kEpilogue = 7, kBiasPointer = 8 };
enum PreferenceAttribute { kMostWorkspace = 1, kReductionSchemes = 3, kAlignmentOfA = 5, kAlignmentOfD = 8 };

struct Heuristic {
  uint64_t algorithm[8];
  size_t workspace;
  int unused[6];
};

struct CublasLt {
  void* library = loaded("libcublasLt.so.13") ? loaded("libcublasLt.so.13") : loaded("libcublasLt.so.12");

  static void* loaded(const char* name) { return dlopen(name, RTLD_LAZY | RTLD_NOLOAD); }

  void* symbol(const char* name) const { return library ? dlsym(library, name) : nullptr; }

#define FASTPATCH_FUNCTION(name, ...) \
  int (*name)(__VA_ARGS__) = reinterpret_cast<int (*)(__VA_ARGS__)>(symbol("cublasLt" #name))
  FASTPATCH_FUNCTION(Create, Object*);
  FASTPATCH_FUNCTION(MatmulDescCreate, Object*, int, cudaDataType);
  FASTPATCH_FUNCTION(MatmulDescSetAttribute, Object, int, const void*, size_t);
  FASTPATCH_FUNCTION(MatmulDescDestroy, Object);
  FASTPATCH_FUNCTION(MatrixLayoutCreate, Object*, cudaDataType, uint64_t, uint64_t, int64_t);
  FASTPATCH_FUNCTION(MatrixLayoutDestroy, Object);
  FASTPATCH_FUNCTION(MatmulPreferenceCreate, Object*);
  FASTPATCH_FUNCTION(MatmulPreferenceSetAttribute, Object, int, const void*, size_t);
  FASTPATCH_FUNCTION(MatmulPreferenceDestroy, Object);
  FASTPATCH_FUNCTION(MatmulAlgoGetHeuristic, Object, Object, Object, Object, Object, Object, Object, int, Heuristic*,
                     int*);
  FASTPATCH_FUNCTION(Matmul, Object, Object, const float*, const void*, Object, const void*, Object, const float*,
                     const void*, Object, void*, Object, const void*, void*, size_t, cudaStream_t);
#undef FASTPATCH_FUNCTION
};

const CublasLt& cublas() {
  static const CublasLt functions;
  return functions;
}

using Owned = std::unique_ptr<void, int (*)(Object)>;

template <class... Parameters, class... Arguments>
Owned created(int (*create)(Object*, Parameters...), int (*destroy)(Object), Arguments... arguments) {
  Object object = nullptr;
  create(&object, arguments...);
  return {object, destroy};
}

template <class T>
void set(int (*setter)(Object, int, const void*, size_t), const Owned& object, int attribute, T value) {
  setter(object.get(), attribute, &value, sizeof(T));
}

// Of a matrix whose rows are dense unless it is transposed. cuBLASLt goes by columns, and so sees its transpose.
Owned layout_of(DType dtype, int64_t rows, int64_t columns, int64_t stride, bool is_transposed) {
  const cudaDataType type = dtype == DType::kFloat32 ? CUDA_R_32F : dtype == DType::kFloat16 ? CUDA_R_16F : CUDA_R_16BF;
  if (!is_transposed) std::swap(rows, columns);
  return created(cublas().MatrixLayoutCreate, cublas().MatrixLayoutDestroy, type, rows, columns, stride);
}

// Computes the transpose of `out` as b^T a^T.
struct Plan {
  Owned description, a, b, out;
  Heuristic heuristic = {};
  int found = 0;

  Plan(Object handle, const MatmulShape& s)
      : description(created(cublas().MatmulDescCreate, cublas().MatmulDescDestroy, kComputeInFloat32, CUDA_R_32F)),
        a(layout_of(s.dtype, s.rows, s.depth, s.a_stride, s.a_is_transposed)),
        b(layout_of(s.dtype, s.depth, s.columns, s.b_stride, s.b_is_transposed)),
        out(layout_of(s.out_dtype, s.rows, s.columns, s.columns, false)) {
    const CublasLt& lt = cublas();
    set(lt.MatmulDescSetAttribute, description, kTransposeA, int32_t(s.b_is_transposed));
    set(lt.MatmulDescSetAttribute, description, kTransposeB, int32_t(s.a_is_transposed));
    if (s.has_bias) set(lt.MatmulDescSetAttribute, description, kEpilogue, uint32_t(kBiasEpilogue));
    // The choice may look at the bias's alignment, so it gets the least that a call can have.
    if (s.has_bias) set(lt.MatmulDescSetAttribute, description, kBiasPointer, uintptr_t(16));
    const Owned preference = created(lt.MatmulPreferenceCreate, lt.MatmulPreferenceDestroy);
    set(lt.MatmulPreferenceSetAttribute, preference, kMostWorkspace, uint64_t(32) << 20);
    set(lt.MatmulPreferenceSetAttribute, preference, kReductionSchemes, uint32_t(kSplitSumsInComputeType));
    for (int at = kAlignmentOfA; at <= kAlignmentOfD; ++at) set(lt.MatmulPreferenceSetAttribute, preference, at, 16u);
    lt.MatmulAlgoGetHeuristic(handle, description.get(), b.get(), a.get(), out.get(), out.get(), preference.get(), 1,
                              &heuristic, &found);
  }
};

// One thread's plans for one GPU. A plan is not shared, as each call writes its bias into it.
class Plans {
 public:
  static Plans& current() {
    thread_local std::map<int, Plans> by_device;
    int device = 0;
    cudaGetDevice(&device);
    return by_device.try_emplace(device, device).first->second;
  }

  explicit Plans(int device) {
    cudaSetDevice(device);  // A new thread has no context before this.
    handle = shared_handle(device);
  }

  const Plan& plan_for(const MatmulShape& shape) {
    Key key;
    std::memcpy(&key, &shape, sizeof(key));
    if (plans_.size() >= kMostPlans) plans_.clear();
    return plans_.try_emplace(key, handle, shape).first->second;
  }

  Object handle;

 private:
  using Key = std::array<int64_t, sizeof(MatmulShape) / sizeof(int64_t)>;
  static constexpr size_t kMostPlans = 4096;

  // It is never destroyed, as that would wait for the GPU.
  static Object shared_handle(int device) {
    static std::mutex mutex;
    static std::map<int, Object> handles;
    const std::lock_guard lock(mutex);
    if (!handles[device]) cublas().Create(&handles[device]);
    return handles[device];
  }

  std::map<Key, Plan> plans_;
};

}  // namespace

bool has_cublas() { return cublas().Matmul != nullptr; }

int64_t matmul_workspace(const MatmulShape& shape) {
  const Plan& plan = Plans::current().plan_for(shape);
  return plan.found ? int64_t(plan.heuristic.workspace) : -1;
}

cudaError_t matmul(const MatmulShape& shape, const MatmulOperands& x, cudaStream_t stream) {
  Plans& plans = Plans::current();
  const Plan& plan = plans.plan_for(shape);
  if (!plan.found) return cudaErrorNotSupported;
  if (x.bias) set(cublas().MatmulDescSetAttribute, plan.description, kBiasPointer, x.bias);
  const float alpha = 1, beta = x.addend ? 1 : 0;
  const int status = cublas().Matmul(plans.handle, plan.description.get(), &alpha, x.b, plan.b.get(), x.a, plan.a.get(),
                                     &beta, x.addend ? x.addend : x.out, plan.out.get(), x.out, plan.out.get(),
                                     plan.heuristic.algorithm, x.workspace, plan.heuristic.workspace, stream);
  return status ? cudaErrorLaunchFailure : cudaSuccess;
}

}  // namespace fastpatch
