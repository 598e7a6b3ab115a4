// The files that a command names.
#pragma once

#include <initializer_list>
#include <utility>

#include "command.hpp"
#include "remate/plan.hpp"

namespace remate::cli {

// From the operands GRAPH and PLAN.
std::pair<Graph, Plan> load_verified(const Arguments& arguments);

// Throws InputError if one of these options names an operand's file, or "-".
void check_outputs(const Arguments& arguments, std::initializer_list<const char*> options);

}  // namespace remate::cli
