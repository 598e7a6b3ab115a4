// A drawing as PNG.
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <new>

#include "draw/drawing.hpp"
#include "draw/lettering.hpp"

namespace remate {
namespace {

constexpr int scale = 2;
constexpr double dash_length = 5;

// A shape's coverage is gathered first and painted once, so that its parts leave no seams.
class Raster {
 public:
  Raster(int width, int height)
      : width_(width),
        height_(height),
        cover_(static_cast<std::size_t>(width) * height),
        pixels_(cover_.size(), channels_of(paper_ink)) {}

  void cover(const Boxes& form) {
    for (const Box& box : form.boxes) {
      const Box area{scale * box.left, scale * box.top, scale * box.right, scale * box.bottom};
      for_pixels(area, [&](double x, double y, float covered) {
        return covered + (std::min(x + 1, area.right) - std::max(x, area.left)) *
                             (std::min(y + 1, area.bottom) - std::max(y, area.top));
      });
    }
  }

  void cover(const Line& form) {
    double travelled = 0;
    for (std::size_t index = 0; index < form.points.size(); ++index) {
      const Point from = form.points[index == 0 ? 0 : index - 1];
      const Point to = form.points[index];
      const double across = to.x - from.x;
      const double down = to.y - from.y;
      const double length = std::max(1e-9, std::hypot(across, down));
      const double reach = form.width / 2 + 1;
      const Box area{
          scale * (std::min(from.x, to.x) - reach), scale * (std::min(from.y, to.y) - reach),
          scale * (std::max(from.x, to.x) + reach), scale * (std::max(from.y, to.y) + reach)};
      for_pixels(area, [&](double x, double y, float covered) -> double {
        const Point offset{(x + 0.5) / scale - from.x, (y + 0.5) / scale - from.y};
        const double along = std::clamp((offset.x * across + offset.y * down) / length, 0., length);
        if (form.dashed && std::fmod(travelled + along, 2 * dash_length) > dash_length + 1) {
          return covered;
        }
        const double distance =
            std::hypot(offset.x - across * along / length, offset.y - down * along / length);
        return std::max<double>(covered, scale * (form.width / 2 - distance) + 0.5);
      });
      travelled += length;
    }
  }

  void cover(const Label& form) {
    for (const Line& line : letter(form)) cover(line);
  }

  void paint(const Ink& ink) {
    const Pixel colour = channels_of(ink);
    for (const std::size_t at : touched_) {
      const float part = std::min(1.0F, cover_[at]);
      for (std::size_t channel = 0; channel < colour.size(); ++channel) {
        std::uint8_t& value = pixels_[at][channel];
        value = static_cast<std::uint8_t>(std::lround(value + part * (colour[channel] - value)));
      }
      cover_[at] = 0;
    }
    touched_.clear();
  }

  // Each row starts with its filter type: none.
  std::string scanlines() const {
    std::string bytes;
    for (std::size_t at = 0; at < pixels_.size(); ++at) {
      if (at % width_ == 0) bytes += '\0';
      bytes.append(pixels_[at].begin(), pixels_[at].end());
    }
    return bytes;
  }

 private:
  using Pixel = std::array<std::uint8_t, 3>;

  static Pixel channels_of(const Ink& ink) {
    const auto channel = [&](int shift) { return static_cast<std::uint8_t>(ink.light >> shift); };
    return {channel(16), channel(8), channel(0)};
  }

  template <typename Update>
  void for_pixels(const Box& area, const Update& update) {
    const auto within = [](double at, int size) {
      return static_cast<int>(std::clamp<double>(at, 0, size));
    };
    for (int y = within(area.top, height_); y < within(std::ceil(area.bottom), height_); ++y) {
      for (int x = within(area.left, width_); x < within(std::ceil(area.right), width_); ++x) {
        const std::size_t at = static_cast<std::size_t>(y) * width_ + x;
        const auto covered = static_cast<float>(update(x, y, cover_[at]));
        if (cover_[at] == 0 && covered > 0) touched_.push_back(at);
        cover_[at] = std::max(cover_[at], covered);
      }
    }
  }

  int width_;
  int height_;
  std::vector<float> cover_;
  std::vector<Pixel> pixels_;
  std::vector<std::size_t> touched_;
};

std::string big_endian(std::size_t number) {
  std::string bytes;
  for (const int shift : {24, 16, 8, 0}) bytes += static_cast<char>(number >> shift);
  return bytes;
}

const Bytef* bytes_of(const std::string& text) {
  return reinterpret_cast<const Bytef*>(text.data());
}

std::string chunk(const char* type, const std::string& content) {
  const std::string body = type + content;
  return big_endian(content.size()) + body + big_endian(crc32(0, bytes_of(body), body.size()));
}

std::string deflated(const std::string& content) {
  uLongf size = compressBound(content.size());
  std::string packed(size, '\0');
  auto* target = reinterpret_cast<Bytef*>(packed.data());
  if (compress(target, &size, bytes_of(content), content.size()) != Z_OK) throw std::bad_alloc();
  packed.resize(size);
  return packed;
}

}  // namespace

std::string to_png(const Drawing& drawing) {
  const int width = scale * drawing.width;
  const int height = scale * drawing.height;
  Raster raster(width, height);
  for (const Shape& shape : drawing.shapes) {
    std::visit([&](const auto& form) { raster.cover(form); }, shape.form);
    raster.paint(shape.ink);
  }
  const std::string eight_bit_rgb{8, 2, 0, 0, 0};
  return "\x89PNG\r\n\x1a\n" +
         chunk("IHDR", big_endian(width) + big_endian(height) + eight_bit_rgb) +
         chunk("IDAT", deflated(raster.scanlines())) + chunk("IEND", "");
}

}  // namespace remate
