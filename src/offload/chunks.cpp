#include "offload/chunks.hpp"

#include <algorithm>

namespace remate {
namespace {

constexpr Bytes least_chunks = 32;  // so that one chunk can be updated while its neighbours move

std::vector<Chunk> chunks_within(const std::vector<Bytes>& sizes, Bytes limit) {
  std::vector<Chunk> chunks{{0, 0}};
  Bytes total = 0;
  for (std::size_t at = 0; at < sizes.size(); ++at) {
    if (total > 0 && total + sizes[at] > limit) {
      chunks.emplace_back(at, at);
      total = 0;
    }
    total += sizes[at];
    ++chunks.back().second;
  }
  return chunks;
}

}  // namespace

std::vector<std::vector<Chunk>> update_chunks(const std::vector<std::vector<Bytes>>& groups,
                                              Bytes least_bytes) {
  Bytes largest = 0;
  Bytes total = 0;
  for (const std::vector<Bytes>& sizes : groups) {
    for (const Bytes size : sizes) {
      largest = std::max(largest, size);
      total += size;
    }
  }
  const Bytes limit = std::max(least_bytes, std::min(largest, total / least_chunks));
  std::vector<std::vector<Chunk>> chunks;
  chunks.reserve(groups.size());
  for (const std::vector<Bytes>& sizes : groups) chunks.push_back(chunks_within(sizes, limit));
  return chunks;
}

}  // namespace remate
