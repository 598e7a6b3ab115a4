// A drawing as SVG.
#include <fmt/format.h>

#include <array>

#include "draw/drawing.hpp"
#include "draw/escape.hpp"

namespace remate {
namespace {

std::string element(const Boxes& form, const Ink& ink) {
  if (form.boxes.empty()) return "";
  std::string path;
  for (const Box& box : form.boxes) {
    path += fmt::format("M{:.5g} {:.5g}H{:.5g}V{:.5g}H{:.5g}z", box.left, box.top, box.right,
                        box.bottom, box.left);
  }
  return fmt::format(R"(<path class="fill {}" fill="#{:06x}" d="{}"/>)", ink.name, ink.light, path);
}

std::string element(const Line& form, const Ink& ink) {
  if (form.points.empty()) return "";
  std::string path;
  for (const Point& point : form.points) {
    path += fmt::format("{}{:.1f} {:.1f}", path.empty() ? 'M' : 'L', point.x, point.y);
  }
  if (form.points.size() == 1) path += "h0";
  return fmt::format(
      R"(<path class="line {}" fill="none" stroke="#{:06x}" stroke-width="{}"{} d="{}"/>)",
      ink.name, ink.light, form.width, form.dashed ? R"( stroke-dasharray="5")" : "", path);
}

std::string element(const Label& form, const Ink& ink) {
  constexpr std::array anchors{"start", "middle", "end"};
  return fmt::format(R"(<text class="fill {}" fill="#{:06x}" x="{:.1f}" y="{:.1f}" )"
                     R"(font-size="{}" text-anchor="{}">{}</text>)",
                     ink.name, ink.light, form.at.x, form.at.y, form.size,
                     anchors.at(static_cast<std::size_t>(form.align)), xml_text(form.text));
}

}  // namespace

std::string to_svg(const Drawing& drawing) {
  std::string svg = fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" )"
      R"(role="img" aria-label="{2}" data-left="{3}" data-right="{4}" data-top="{5}" )"
      R"(data-bottom="{6}" font-family="Helvetica, Arial, sans-serif" stroke-linecap="round" )"
      R"(stroke-linejoin="round">)",
      drawing.width, drawing.height, xml_text(drawing.description), drawing.frame.left,
      drawing.frame.right, drawing.frame.top, drawing.frame.bottom);
  svg += element(Boxes{{{0, 0, 1.0 * drawing.width, 1.0 * drawing.height}}}, paper_ink);
  for (const Shape& shape : drawing.shapes) {
    svg +=
        '\n' + std::visit([&](const auto& form) { return element(form, shape.ink); }, shape.form);
  }
  return svg + "</svg>\n";
}

std::string ink_styles(std::span<const Ink> inks) {
  std::string light;
  std::string dark;
  std::string classes;
  for (const Ink& ink : inks) {
    light += fmt::format("--{}:#{:06x};", ink.name, ink.light);
    dark += fmt::format("--{}:#{:06x};", ink.name, ink.dark);
    classes += fmt::format(".{0}{{--ink:var(--{0})}}", ink.name);
  }
  return fmt::format(
      ":root{{{}}}\n@media (prefers-color-scheme:dark){{:root{{{}}}}}\n{}\n"
      ".fill{{fill:var(--ink)}}.line{{stroke:var(--ink)}}\n",
      light, dark, classes);
}

}  // namespace remate
