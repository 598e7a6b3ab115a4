#include "capture/costs.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <initializer_list>
#include <numeric>

namespace remate {
namespace {

constexpr double flops_per_second = 1e13;
constexpr double bytes_per_second = 5e11;
constexpr double core_flops_per_second = 8e10;
constexpr double core_bytes_per_second = 1e10;
constexpr double launch_seconds = 5e-6;

double elements(const ValueRecord& value) {
  return std::accumulate(value.shape.begin(), value.shape.end(), 1.0, std::multiplies<>());
}

// The size of an axis, which counts from the back if negative. It is never 0, so it can divide.
double extent(const ValueRecord& value, std::ptrdiff_t axis) {
  if (axis < 0) axis += std::ssize(value.shape);
  if (axis < 0 || axis >= std::ssize(value.shape)) return 1;
  return static_cast<double>(std::max<std::int64_t>(1, value.shape[axis]));
}

// Operands of bmk and bkn elements and a result of bmn take 2bmnk flops. Deriving that from the
// three element counts works whichever operand is transposed.
double product_flops(const ValueRecord& left, const ValueRecord& right, const ValueRecord& result) {
  const auto batch = [](const ValueRecord& value) {
    return std::max(1.0, elements(value) / extent(value, -1) / extent(value, -2));
  };
  const double shared = std::min({batch(left), batch(right), batch(result)});
  return 2 * std::sqrt(elements(left) * elements(right) * elements(result) / shared);
}

// Each element of the convolution's result takes one filter of the bank.
double convolution_flops(const ValueRecord& result, const ValueRecord& bank, double filters) {
  return 2 * elements(result) * elements(bank) / filters;
}

}  // namespace

double count_flops(std::string_view kind, std::span<const ValueRecord> inputs,
                   std::span<const ValueRecord> outputs) {
  if (inputs.size() < 2 || outputs.empty()) return 0;
  const auto is = [&](std::initializer_list<std::string_view> kinds) {
    return std::find(kinds.begin(), kinds.end(), kind) != kinds.end();
  };
  const auto mentions = [&](std::string_view word) { return kind.find(word) != kind.npos; };
  const ValueRecord& result = outputs.front();

  if (mentions("MatMul") || is({"Einsum", "mm", "bmm", "addmm", "baddbmm"})) {
    return product_flops(inputs[inputs.size() - 2], inputs.back(), result);
  }
  if (mentions("Conv2D") || mentions("Conv3D") || mentions("DepthwiseConv")) {
    const ValueRecord& bank = mentions("BackpropFilter") ? result : inputs[1];
    const double filters = extent(bank, -1) * (mentions("Depthwise") ? extent(bank, -2) : 1);
    return convolution_flops(mentions("Backprop") ? inputs.back() : result, bank, filters);
  }
  if (is({"convolution"})) return convolution_flops(result, inputs[1], extent(inputs[1], 0));
  if (inputs.size() < 3) return 0;
  if (is({"convolution_backward"})) {
    return 2 * convolution_flops(inputs[0], inputs[2], extent(inputs[2], 0));
  }
  if (mentions("scaled_dot_product")) {  // two products forward, five backward
    return (mentions("backward") ? 10 : 4) * elements(inputs[0]) * extent(inputs[2], -2);
  }
  return 0;
}

double estimate_seconds(std::string_view kind, std::span<const ValueRecord> inputs,
                        std::span<const ValueRecord> outputs, int cpu_threads) {
  double moved = 0;
  for (const ValueRecord& value : inputs) moved += static_cast<double>(value.bytes);
  for (const ValueRecord& value : outputs) moved += static_cast<double>(value.bytes);
  const double flops = count_flops(kind, inputs, outputs);
  if (cpu_threads > 0) {
    return std::max(flops / core_flops_per_second, moved / core_bytes_per_second) / cpu_threads;
  }
  return launch_seconds + std::max(flops / flops_per_second, moved / bytes_per_second);
}

}  // namespace remate
