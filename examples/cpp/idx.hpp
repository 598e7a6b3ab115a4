// Reads MNIST's IDX files of bytes, gzipped or not.
#pragma once

#include <torch/types.h>
#include <zlib.h>

#include <array>
#include <filesystem>
#include <memory>
#include <stdexcept>

inline torch::Tensor read_idx(std::filesystem::path path, int dimensions) {
  if (!std::filesystem::exists(path)) path += ".gz";
  const auto fault = [&](const char* what) { return std::runtime_error(path.string() + what); };
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) throw fault(": cannot open it");
  const auto read = [&](void* into, std::size_t bytes) {
    if (gzfread(into, 1, bytes, file.get()) != bytes) throw fault(": it ends too soon");
  };
  const auto read_number = [&] {
    std::array<std::uint8_t, 4> bytes{};
    read(bytes.data(), bytes.size());
    std::int64_t number = 0;
    for (const std::uint8_t byte : bytes) number = number * 256 + byte;
    return number;
  };

  constexpr std::int64_t unsigned_bytes = 0x800;
  if (read_number() != unsigned_bytes + dimensions) throw fault(": not the expected IDX header");
  std::vector<std::int64_t> shape(dimensions);
  for (std::int64_t& size : shape) size = read_number();
  torch::Tensor tensor = torch::empty(shape, torch::kByte);
  read(tensor.data_ptr(), tensor.nbytes());
  return tensor;
}
