#include "remate/budget.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <string>

#include "graph/limits.hpp"
#include "graph/text.hpp"
#include "remate/errors.hpp"

namespace remate {
namespace {

constexpr std::string_view spellings =
    "write bytes (8e9), a size (8GiB, 500MB), a share of the plain peak (50%) or min";

std::string_view trim(std::string_view text) {
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1);
}

// Lower case, with plain spaces for the no-break ones that documents put before a unit.
std::string normalize(std::string_view text) {
  std::string result(text);
  for (const std::string_view space : {"\xc2\xa0", "\xe2\x80\xaf"}) {
    for (std::size_t at = 0; (at = result.find(space, at)) != std::string::npos;) {
      result.replace(at, space.size(), " ");
    }
  }
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  std::erase(result, '_');
  return std::string(trim(result));
}

std::optional<long double> unit_bytes(std::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") return 1;
  const std::size_t prefix = std::string_view("kmgtp").find(unit[0]);
  if (prefix == std::string_view::npos) return std::nullopt;
  const auto power = static_cast<long double>(prefix + 1);
  unit.remove_prefix(1);
  if (unit.empty() || unit == "b") return std::pow(1000.0L, power);
  if (unit == "i" || unit == "ib") return std::pow(1024.0L, power);
  return std::nullopt;
}

}  // namespace

Budget parse_budget(std::string_view text) {
  const auto fault = [&](std::string_view reason) {
    return InputError(fmt::format("budget {} {}", quote(text), reason));
  };
  const std::string clean = normalize(text);
  if (clean == "min") return {.kind = Budget::Kind::smallest};
  if (clean == "auto") return {.kind = Budget::Kind::automatic};
  if (clean.find(',') != std::string::npos) {
    std::string decimal(trim(text));
    std::string grouped = decimal;
    std::replace(decimal.begin(), decimal.end(), ',', '.');
    std::erase(grouped, ',');
    const bool one_comma = decimal.size() == grouped.size() + 1;
    throw fault(fmt::format("is ambiguous because of the comma: write {}{}",
                            one_comma ? quote(decimal) + " or " : "", quote(grouped)));
  }

  long double number = 0;
  const char* const last = clean.data() + clean.size();
  const auto [end, status] = std::from_chars(clean.data(), last, number);
  if (status != std::errc() || !std::isfinite(number)) {
    throw fault(fmt::format("is not understood: {}", spellings));
  }
  if (number <= 0) throw fault("must be more than zero");
  const std::string_view unit = trim({end, last});
  if (unit == "%") {
    if (number > 1e6L) throw fault("is too large");
    return {.kind = Budget::Kind::share, .share = static_cast<double>(number / 100)};
  }
  const std::optional<long double> scale = unit_bytes(unit);
  if (!scale) throw fault(fmt::format("has an unknown unit {}: {}", quote(unit), spellings));
  if (unit.empty() && number < 1024 && number != std::floor(number)) {
    const auto plain = static_cast<double>(number);
    throw fault(fmt::format("is ambiguous: write {:g}% for a share of the plain peak, or {:g}GiB",
                            number < 1 ? plain * 100 : plain, plain));
  }
  // The small addend keeps 4.35 kB from landing just under 4350.
  const long double bytes = std::floor(number * *scale + 1e-4L);
  if (bytes < 1) throw fault("is less than one byte");
  if (bytes > max_total_bytes) throw fault("is too large: the limit is 2^60 bytes");
  return {.bytes = static_cast<Bytes>(bytes)};
}

}  // namespace remate
