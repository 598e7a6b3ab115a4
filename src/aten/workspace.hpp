// The workspace of a call that is too large to run, from the copies that kernels are known to make.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "remate/graph.hpp"

namespace remate {

struct Operand {
  std::vector<std::int64_t> strides;
  std::int64_t elements = 0;
  Bytes item_bytes = 0;
  bool is_floating = false;
  bool is_contiguous = true;
};

struct AtenCall {
  std::string kind;  // empty for another library's op
  bool is_pointwise = false;
  bool is_reduction = false;
  std::vector<Operand> inputs;
  Bytes made_bytes = 0;
};

// `cpu_threads` is 0 for a GPU. `has_bfloat16` says that the CPU multiplies 16-bit floats natively.
Bytes assumed_workspace(const AtenCall& call, int cpu_threads, bool has_bfloat16);

}  // namespace remate
