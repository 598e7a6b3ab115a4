// The `remate` program.
#include <fmt/format.h>

#include "remate/version.hpp"

int main() {
  fmt::print("remate {}\n", remate::version());
}
