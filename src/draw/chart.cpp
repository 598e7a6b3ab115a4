#include "draw/chart.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "draw/escape.hpp"

namespace remate {
namespace {

constexpr double margin = 8;
constexpr double row_height = 20;
constexpr double text_size = 13;
constexpr double title_size = 16;

// The viewer chooses the font, so this is only the mean width of a sans-serif letter.
double text_width(std::string_view text, double size) {
  return 0.52 * size * static_cast<double>(text.size());
}

struct Tick {
  double value = 0;
  std::string text;
};

// At most about `most` round values.
std::vector<Tick> ticks_of(const Axis& axis, double most) {
  double unit = axis.unit == Axis::Unit::share ? 0.01 : 1;
  std::string_view suffix = axis.unit == Axis::Unit::share ? "%" : "";
  if (axis.unit == Axis::Unit::bytes) {
    constexpr std::array names{" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"};
    std::size_t name = 0;
    for (; axis.high >= 2048 * unit && name + 1 < names.size(); unit *= 1024) ++name;
    suffix = names.at(name);
  }
  double least = (axis.high - axis.low) / unit / most;
  if (unit == 1) least = std::max(least, 1.0);
  const double power = std::pow(10, std::floor(std::log10(least)));
  const double step = power * (least <= power       ? 1
                               : least <= 2 * power ? 2
                               : least <= 5 * power ? 5
                                                    : 10);
  std::vector<Tick> ticks;
  for (auto index = static_cast<std::int64_t>(std::ceil(axis.low / unit / step));
       index * step * unit <= axis.high; ++index) {
    ticks.push_back({index * step * unit, fmt::format("{:.8g}{}", index * step, suffix)});
  }
  return ticks;
}

Axis widened(Axis axis) {
  if (!(axis.high > axis.low)) axis.high = axis.low + std::max(1.0, axis.low);
  return axis;
}

}  // namespace

Chart::Chart(const ChartSize& size, const std::string& title,
             const std::vector<LegendEntry>& legend, Axis across, Axis up)
    : across_(widened(std::move(across))),
      up_(widened(std::move(up))),
      drawing_{.width = size.width, .description = title} {
  double top = margin;
  if (size.titled) {
    add(text_ink,
        Label{
            shorten(title, size.width / 10), {margin, top + title_size}, Align::start, title_size});
    top += title_size + 12;
  }
  top = add_legend(legend, top);
  add(muted_ink, Label{up_.title, {margin, top + row_height - 2}});
  top += row_height + 12;
  drawing_.frame = {70, top, size.width - 2 * margin, top + size.frame_height};
  drawing_.height = static_cast<int>(frame().bottom + 2 * row_height + margin);
  add_axes();
}

double Chart::x(double value) const {
  return frame().left + frame().width() * (value - across_.low) / (across_.high - across_.low);
}

double Chart::y(double value) const {
  const double distance = frame().height() * (value - up_.low) / (up_.high - up_.low);
  return up_.downwards ? frame().top + distance : frame().bottom - distance;
}

double Chart::add_legend(const std::vector<LegendEntry>& legend, double top) {
  using Mark = LegendEntry::Mark;
  double left = margin;
  for (const auto& [text, ink, mark] : legend) {
    const double mark_width = mark == Mark::line || mark == Mark::dashes ? 16 : 11;
    const double width = mark_width + 6 + text_width(text, text_size);
    if (left > margin && left + width > drawing_.width - margin) {
      left = margin;
      top += row_height;
    }
    const double middle = top + row_height / 2;
    if (mark == Mark::area) {
      add(ink, Boxes{{{left, middle - 5.5, left + mark_width, middle + 5.5}}});
    } else if (mark == Mark::dot) {
      add(ink, Line{{{left + mark_width / 2, middle}}, 9});
    } else {
      add(ink, Line{{{left, middle}, {left + mark_width, middle}}, 2, mark == Mark::dashes});
    }
    add(text_ink, Label{text, {left + mark_width + 6, middle + 4.5}});
    left += width + 16;
  }
  return top + row_height;
}

void Chart::add_axes() {
  const Box box = frame();
  for (const auto& [value, text] : ticks_of(up_, box.height() / 40)) {
    add(grid_ink, Line{{{box.left, y(value)}, {box.right, y(value)}}});
    add(muted_ink, Label{text, {box.left - 6, y(value) + 4}, Align::end, text_size - 1});
  }
  for (const auto& [value, text] : ticks_of(across_, box.width() / 70)) {
    add(muted_ink, Line{{{x(value), box.bottom}, {x(value), box.bottom + 4}}});
    const double middle = std::min(x(value), drawing_.width - text_width(text, text_size) / 2);
    add(muted_ink, Label{text, {middle, box.bottom + 18}, Align::middle, text_size - 1});
  }
  add(muted_ink, Line{{{box.left, box.bottom}, {box.right, box.bottom}}});
  add(muted_ink, Label{across_.title,
                       {(box.left + box.right) / 2, box.bottom + 2 * row_height - 2},
                       Align::middle});
}

}  // namespace remate
