#include "draw/lettering.hpp"

#include <algorithm>
#include <array>

namespace remate {
namespace {

// A point is two hex digits, x and y, and a space lifts the pen. Capitals reach from y = 0 to the
// baseline at y = 10. As in TrueType, "~" marks the control point of a quadratic curve, and the
// curve passes midway between two such points in a row.
// clang-format off
constexpr std::array<std::string_view, 96> glyphs{
    /*   */ "", "0007 0a", "0003 2023", "301a 604a 0373 0767",
    /* $ */ "62~5131~01~05~65~6939~1908 303b", "20~40~4424~04~0020 902a 96~b6~ba9a~7a~7696",
    /* & */ "7a23~0030~6034~05~0a3a~6a76", "0003", "20~02~0a2c", "00~22~2a0c", "2024 0143 4103",
    /* + */ "3339 0666", "190c", "0646", "0a", "400b",
    /* 0 */ "30~60~6a3a~0a~0030", "02~21303a", "02~0030~60~64360a6a",
    /* 3 */ "01~1030~60~6525~65~6a3a~1a09", "5a500777", "601005~1434~64~6a3a~1a09",
    /* 6 */ "5040~0006~0a3a~6a~6434~0407", "00602a", "35~05~0030~60~6535~65~6a3a~0a~0535",
    /* 9 */ "1a2a~6a64~6030~00~0636~6663", "04 0a", "14 190c", "630669", "0464 0868", "036609",
    /* ? */ "02~0030~60~63~3537 3a", "75~7353~33~3858~7875 7378~a8a5~a050~00~0b5b7b",
    /* A */ "0a408a 1777", "0a0030~60~643404 34~74~7a4a0a", "82~7040~00~0a4a~7a88",
    /* D */ "0a0030~70~7a3a0a", "60000a6a 0555", "60000a 0555", "82~7040~00~0a4a~8a8555",
    /* H */ "000a 707a 0575", "000a", "5057~5a2a~0a08", "000a 7006 347a", "000a6a", "0a0048808a",
    /* N */ "0a007a70", "40~80~8a4a~0a~0040", "0a0040~70~764606", "40~80~8a4a~0a~0040 588b",
    /* R */ "0a0040~70~754505 457a", "72~6030~00~04~76~7a4a~1a08", "0080 404a", "0006~0a~7a7670",
    /* V */ "004a80", "002a518aa0", "007a 700a", "004680 464a", "00700a7a",
    /* [ */ "20000c2c", "004b", "00202c0c", "043064", "0c6c", "0022",
    /* a */ "33~63~6a3a~0a~0333 636a", "33~63~6a3a~0a~0333 000a", "54~4333~03~0a3a~4a59",
    /* d */ "33~63~6a3a~0a~0333 606a", "0666~6333~03~0a3a~5a69", "30~10121a 0333",
    /* g */ "33~63~6a3a~0a~0333 636a~6d3d~1d0c", "000a 06~0333~53555a", "030a 00", "131b~1d0d 10",
    /* k */ "000a 5307 265a", "000a", "030a 05~0323~43454a 45~4363~83858a", "030a 06~0333~53555a",
    /* o */ "33~63~6a3a~0a~0333", "33~63~6a3a~0a~0333 030d", "33~63~6a3a~0a~0333 636d",
    /* r */ "030a 06~0333", "54~4323~03~06~57~5a3a~1a09", "1118~1a3a 0333", "0308~0a2a~5a57 535a",
    /* v */ "033a63", "032a446a83", "035a 530a", "033a 632c~1d0d", "03530a5a",
    /* { */ "30~10~1606~16~1c3c", "000c", "00~20~2636~26~2c0c", "07~24~4865",
    /* any other */ "01616a0a01"};
// clang-format on

constexpr double units_per_size = 0.07;
constexpr double baseline = 10;
constexpr double spacing = 2.3;

struct Knot {
  Point at;
  bool is_control = false;
};

Point between(Point from, Point to, double part) {
  return {from.x + (to.x - from.x) * part, from.y + (to.y - from.y) * part};
}

std::vector<Point> flatten(const std::vector<Knot>& knots) {
  constexpr int pieces = 6;
  std::vector<Point> points;
  for (std::size_t index = 0; index < knots.size(); ++index) {
    const Point here = knots[index].at;
    if (!knots[index].is_control) {
      points.push_back(here);
      continue;
    }
    const Point from = points.back();
    const Knot& next = knots.at(index + 1);
    const Point to = next.is_control ? between(here, next.at, 0.5) : next.at;
    for (int piece = 1; piece <= pieces; ++piece) {
      const double part = 1.0 * piece / pieces;
      points.push_back(between(between(from, here, part), between(here, to, part), part));
    }
  }
  return points;
}

std::vector<std::vector<Point>> strokes_of(std::string_view glyph) {
  const auto digit = [](char hex) { return hex <= '9' ? hex - '0' + 0.0 : hex - 'a' + 10.0; };
  std::vector<std::vector<Point>> strokes;
  std::vector<Knot> knots;
  for (std::size_t at = 0; at < glyph.size();) {
    const bool is_control = glyph[at] == '~';
    if (is_control) ++at;
    knots.push_back({{digit(glyph[at]), digit(glyph[at + 1])}, is_control});
    at += 2;
    if (at < glyph.size() && glyph[at] != ' ') continue;
    strokes.push_back(flatten(knots));
    knots.clear();
    ++at;
  }
  return strokes;
}

// Appends the text's strokes in the font's units, and returns its width.
double lay_out(std::string_view text, std::vector<Line>& lines) {
  double pen = spacing / 2;
  for (const char byte : text) {
    const auto code = static_cast<unsigned char>(byte);
    if ((code & 0xc0) == 0x80) continue;  // the rest of a UTF-8 character
    const std::string_view glyph = code >= ' ' && code <= '~' ? glyphs[code - ' '] : glyphs.back();
    double width = glyph.empty() ? 2 : 0.6;
    const double bearing = byte == '.' || byte == ':' ? 0.7 : 0;
    pen += bearing;
    for (std::vector<Point>& stroke : strokes_of(glyph)) {
      for (Point& point : stroke) {
        width = std::max(width, point.x);
        point.x += pen;
      }
      lines.push_back({std::move(stroke)});
    }
    pen += width + bearing + spacing;
  }
  return pen - spacing / 2;
}

}  // namespace

std::vector<Line> letter(const Label& label) {
  std::vector<Line> lines;
  const double width = lay_out(label.text, lines);
  const double unit = label.size * units_per_size;
  const double left = label.at.x - unit * width * static_cast<int>(label.align) / 2;
  for (Line& line : lines) {
    line.width = unit * (line.points.size() == 1 ? 1.7 : 1.15);
    for (Point& point : line.points) {
      point = {left + unit * point.x, label.at.y + unit * (point.y - baseline - 0.5)};
    }
  }
  return lines;
}

double text_width(std::string_view text, double size) {
  std::vector<Line> lines;
  return lay_out(text, lines) * size * units_per_size;
}

}  // namespace remate
