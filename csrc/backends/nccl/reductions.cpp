#include "backends/nccl/reductions.h"

namespace rankwise::backends::nccl {
namespace {

using enum ReduceOp;

std::optional<ncclDataType_t> type_of(DType dtype) {
  switch (dtype.code()) {
    case DType::Int8:
      return ncclInt8;
    case DType::Bool:
    case DType::UInt8:
      return ncclUint8;
    case DType::Int32:
      return ncclInt32;
    case DType::UInt32:
      return ncclUint32;
    case DType::Int64:
      return ncclInt64;
    case DType::UInt64:
      return ncclUint64;
    case DType::Float16:
      return ncclFloat16;
    case DType::BFloat16:
      return ncclBfloat16;
    case DType::Float32:
    case DType::Complex64:
      return ncclFloat32;
    case DType::Float64:
    case DType::Complex128:
      return ncclFloat64;
    default:
      return std::nullopt;
  }
}

std::optional<ncclRedOp_t> operator_of(DType dtype, ReduceOp op) {
  if (dtype == DType::Bool) {
    if (op == Bxor) return std::nullopt;
    return op == Sum || op == Max || op == Bor ? ncclMax : ncclMin;
  }
  switch (op) {
    case Sum:
      return ncclSum;
    case Avg:
      return ncclAvg;
    case Prod:
      return ncclProd;
    case Min:
      return ncclMin;
    case Max:
      return ncclMax;
    default:
      return std::nullopt;
  }
}

}  // namespace

std::optional<Reduction> translate(const Arithmetic& arithmetic) {
  const DType dtype = arithmetic.dtype;
  const auto type = type_of(dtype);
  const auto op = operator_of(dtype, arithmetic.op);
  // Complex numbers can be added as pairs of reals, but not multiplied.
  const bool complex = dtype == DType::Complex64 || dtype == DType::Complex128;
  if (!type || !op || (complex && arithmetic.op == Prod)) return std::nullopt;
  return Reduction{*type, dtype.size() / (complex ? 2 : 1), *op};
}

}  // namespace rankwise::backends::nccl
