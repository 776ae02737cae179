// One MXFP4 MoE stage of Composable Kernel, with the template arguments that aiter f3be04a1 gives it.
//
// The device pass gives the code object. The host pass gives a library in which CK's own code picks the
// kernel and fills its argument, and a HIP runtime of a few lines writes the launch down instead of starting
// it. The build defines STAGE (1 or 2), THREADS, BLOCK_M, BLOCK_N and PIPELINE (v1 or v3).

#include <hip/hip_runtime.h>

#include <cstring>
#include <map>

#include "ck/ck.hpp"
#include "ck/tensor_operation/gpu/device/impl/device_moe_mx_gemm_bpreshuffle.hpp"
#include "ck/tensor_operation/gpu/element/element_wise_operation.hpp"

namespace {

template <ck::index_t... values>
using List = ck::Sequence<values...>;
using Rows = ck::tensor_layout::gemm::RowMajor;
using Columns = ck::tensor_layout::gemm::ColumnMajor;
using Codes = ck::f4x2_pk_t;
using Scales = ck::e8m0_bexp_t;
using Unchanged = ck::tensor_operation::element_wise::PassThrough;

constexpr bool gate_up = STAGE == 1;
constexpr int mfma_rows = 16, block_k_bytes = 128, load_bytes = 16, scale_block = 32;
constexpr int mfmas_down = BLOCK_M / mfma_rows, mfmas_across = BLOCK_N / mfma_rows / (THREADS / 64);
constexpr int loading_lanes = block_k_bytes / load_bytes;
// How the threads are laid over the output tile, and how many values each stores at once.
constexpr int store_lanes =
    THREADS > 64 ? BLOCK_N / 2 / mfmas_across : BLOCK_N / (gate_up ? mfmas_across : 2);
constexpr int store_rows = gate_up ? store_lanes : THREADS / store_lanes;
constexpr int store_run = gate_up ? 8 : 2;

using Loaders = List<loading_lanes, THREADS / loading_lanes, 1>;
using RowsFirst = List<1, 0, 2>;

}  // namespace

// The kernel applies the activation and the routing weight itself.
struct RoundToBf16 {
  template <typename... Unused>
  __host__ __device__ constexpr void operator()(ck::bhalf_t& out, const float& sum, const Unused&...) const {
    out = ck::type_convert<ck::bhalf_t>(sum);
  }
};

// clang-format off
using Stage = ck::tensor_operation::device::DeviceMoeGemmMXBPreShuffle<
    Rows, Columns, ck::Tuple<Rows, Columns, Rows>, Rows,
    Codes, Scales, Codes, Scales, ck::Tuple<float, float, float>, ck::bhalf_t, float, float,
    Unchanged, Unchanged, RoundToBf16, ck::tensor_operation::device::GemmSpecialization::Default,
    scale_block, THREADS, BLOCK_M, BLOCK_N, block_k_bytes, load_bytes, load_bytes,
    mfma_rows, mfma_rows, mfmas_down, mfmas_across,
    Loaders, RowsFirst, RowsFirst, 2, load_bytes, load_bytes, 1,
    Loaders, RowsFirst, RowsFirst, 2, load_bytes, load_bytes, 1,
    2, mfmas_across, List<1, store_rows, 1, THREADS / store_rows>, List<store_run, 1, store_run>,
    ck::BlockGemmPipelineScheduler::Intrawave, ck::BlockGemmPipelineVersion::PIPELINE,
    /*SiLU*/ gate_up, /*swizzle N*/ false, gate_up, /*routing weights*/ !gate_up, ck::index_t, Codes>;
// clang-format on

// ck_launcher.py mirrors these two records.
struct Call {
  void *x, *x_scales, *w, *w_scales, *slots, *block_experts, *counts, *weights, *out;
  int tokens, top_k, sorted_rows, n, k;
};

struct Launch {
  const char* kernel;
  dim3 grid, block;
  unsigned char argument[sizeof(Stage::Argument)];
};

static Launch launch;

static std::map<const void*, const char*>& kernel_names() {
  static std::map<const void*, const char*> names;
  return names;
}

extern "C" {

// Null if CK does not support the call.
const Launch* plan_launch(const Call* call) {
  const int k = call->k, scales_stride = k / scale_block;
  auto argument = Stage::MakeArgument(call->slots, call->block_experts, call->counts, call->x, call->x_scales,
                                      call->w, call->w_scales, {nullptr, nullptr, call->weights}, call->out,
                                      call->tokens, call->top_k, call->sorted_rows, call->n, k, k,
                                      scales_stride, k, scales_stride, {1, 1, 0}, call->n, 1, {}, {}, {});
  if (!Stage::IsSupportedArgument(argument)) return nullptr;
  Stage::MakeInvoker().Run(argument, StreamConfig{});
  return &launch;
}

// All that CK and the compiler's launch stubs need of the HIP runtime on this path.

void** __hipRegisterFatBinary(const void*) { return nullptr; }

void __hipUnregisterFatBinary(void**) {}

int __hipRegisterFunction(void**, const void* stub, char*, const char* name, ...) {
  kernel_names()[stub] = name;
  return 0;
}

hipError_t __hipPushCallConfiguration(dim3 grid, dim3 block, size_t, hipStream_t) {
  launch.grid = grid, launch.block = block;
  return hipSuccess;
}

hipError_t __hipPopCallConfiguration(dim3*, dim3*, size_t*, hipStream_t*) { return hipSuccess; }

hipError_t hipLaunchKernel(const void* stub, dim3, dim3, void** arguments, size_t, hipStream_t) {
  launch.kernel = kernel_names().at(stub);
  std::memcpy(launch.argument, arguments[0], sizeof launch.argument);
  return hipSuccess;
}

// Named by code that this path never reaches.
hipError_t hipMalloc(void**, size_t) { return hipErrorNotSupported; }
hipError_t hipFree(void*) { return hipErrorNotSupported; }
hipError_t hipMemcpy(void*, const void*, size_t, hipMemcpyKind) { return hipErrorNotSupported; }
hipError_t hipMemsetAsync(void*, int, size_t, hipStream_t) { return hipErrorNotSupported; }
const char* hipGetErrorString(hipError_t) { return "there is no HIP runtime"; }

hipError_t hipGetLastError() { return hipSuccess; }

hipError_t hipGetDevice(int* device) { return *device = 0, hipSuccess; }

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int) {
  return std::strcpy(properties->gcnArchName, "gfx950"), hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* warp_size, hipDeviceAttribute_t, int) {
  return *warp_size = 64, hipSuccess;
}
}
