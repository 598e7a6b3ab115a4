// Stored plans carry this hash, so what it covers and how never changes.
#include <fmt/format.h>

#include "remate/graph.hpp"

namespace remate {
namespace {

// 64-bit FNV-1a over little-endian 64-bit integers.
class Hash {
 public:
  void add(std::int64_t number) {
    for (int shift = 0; shift < 64; shift += 8) {
      state_ = (state_ ^ ((static_cast<std::uint64_t>(number) >> shift) & 0xff)) * 0x100000001b3;
    }
  }

  void add(const std::vector<std::int32_t>& indices) {
    add(std::ssize(indices));
    for (const std::int32_t index : indices) add(index);
  }

  std::string hex() const { return fmt::format("{:016x}", state_); }

 private:
  std::uint64_t state_ = 0xcbf29ce484222325;
};

}  // namespace

std::string fingerprint(const Graph& graph) {
  Hash hash;
  hash.add(std::ssize(graph.tensors));
  for (const Tensor& tensor : graph.tensors) hash.add(tensor.bytes);
  hash.add(std::ssize(graph.ops));
  for (const Op& op : graph.ops) {
    hash.add(op.inputs);
    hash.add(op.outputs);
    hash.add(op.workspace);
    hash.add(op.recomputable ? 1 : 0);
    hash.add(op.after);
    hash.add(op.overwrites);
    hash.add(op.barrier ? 1 : 0);
    hash.add(std::ssize(op.reuses));
    for (const Reuse& reuse : op.reuses) {
      hash.add(reuse.output);
      hash.add(reuse.input);
    }
  }
  hash.add(graph.outputs);
  return hash.hex();
}

}  // namespace remate
