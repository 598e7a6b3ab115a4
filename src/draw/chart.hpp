// The title, legend and axes around a plot's data.
#pragma once

#include <string>
#include <vector>

#include "draw/drawing.hpp"

namespace remate {

inline constexpr Ink muted_ink{"muted", 0x59636e, 0x9aa4af};
inline constexpr Ink grid_ink{"grid", 0xe4e7eb, 0x2e343b};

struct Axis {
  enum class Unit : std::uint8_t { count, bytes, share };

  std::string title;
  Unit unit = Unit::count;
  double low = 0;
  double high = 1;
  bool downwards = false;
};

struct LegendEntry {
  enum class Mark : std::uint8_t { area, line, dashes, dot };

  std::string text;
  Ink ink;
  Mark mark = Mark::area;
};

struct ChartSize {
  int width = 880;
  int frame_height = 300;
  bool titled = true;  // a page has headings of its own
};

class Chart {
 public:
  Chart(const ChartSize& size, const std::string& title, const std::vector<LegendEntry>& legend,
        Axis across, Axis up);

  const Box& frame() const { return drawing_.frame; }

  // From data to the drawing's coordinates.
  double x(double value) const;
  double y(double value) const;

  template <typename Form>
  void add(const Ink& ink, Form form) {
    Shape& shape = drawing_.shapes.emplace_back();
    shape.ink = ink;
    shape.form = std::move(form);
  }

  const Drawing& drawing() const { return drawing_; }

 private:
  double add_legend(const std::vector<LegendEntry>& legend, double top);
  void add_axes();

  Axis across_;
  Axis up_;
  Drawing drawing_;
};

}  // namespace remate
