#include "remate/version.hpp"

namespace remate {

std::string_view version() {
  return REMATE_VERSION;
}

}  // namespace remate
