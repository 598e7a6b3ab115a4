// A picture as a list of shapes, and its SVG.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace remate {

// A colour by its use. In a page, the name is a CSS class that follows dark mode.
struct Ink {
  std::string_view name;
  std::uint32_t light = 0;  // 0xrrggbb
  std::uint32_t dark = 0;
};

inline constexpr Ink paper_ink{"paper", 0xffffff, 0x16191d};
inline constexpr Ink text_ink{"text", 0x1f2328, 0xe6e8eb};

struct Point {
  double x = 0;
  double y = 0;  // downwards
};

struct Box {
  double left = 0;
  double top = 0;
  double right = 0;
  double bottom = 0;

  double width() const { return right - left; }
  double height() const { return bottom - top; }
};

struct Boxes {
  std::vector<Box> boxes;
};

// With round ends, so that a single point is a dot.
struct Line {
  std::vector<Point> points;
  double width = 1;
  bool dashed = false;
};

enum class Align : std::uint8_t { start, middle, end };

struct Label {
  std::string text;
  Point at;  // on the baseline
  Align align = Align::start;
  double size = 13;
};

struct Shape {
  Ink ink;
  std::variant<Boxes, Line, Label> form;
};

struct Drawing {
  int width = 0;
  int height = 0;
  std::string description;  // for those who cannot see it
  Box frame;                // where the data is
  std::vector<Shape> shapes;
};

// One <svg> element, valid as a file and inside HTML.
std::string to_svg(const Drawing& drawing);

// CSS that colours the inks' classes, in light and in dark mode.
std::string ink_styles(std::span<const Ink> inks);

}  // namespace remate
