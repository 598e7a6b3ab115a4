// Op times estimated from shapes, for ops that were not measured.
#pragma once

#include <span>
#include <string_view>

#include "capture/records.hpp"

namespace remate {

// Floating-point operations of a matrix product, convolution or attention; 0 for other kinds.
// Kinds are TensorFlow's op types and ATen's op names, with their tensor inputs in order.
double count_flops(std::string_view kind, std::span<const ValueRecord> inputs,
                   std::span<const ValueRecord> outputs);

// A roofline estimate for a typical accelerator, or for a CPU if `cpu_threads` is above 0.
double estimate_seconds(std::string_view kind, std::span<const ValueRecord> inputs,
                        std::span<const ValueRecord> outputs, int cpu_threads = 0);

}  // namespace remate
