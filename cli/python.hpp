// The work that the program leaves to the package's Python.
#pragma once

#include <string>
#include <vector>

namespace remate::cli {

// Replaces this process with `python3 -m module`. It returns, with errno set, only if that fails.
void exec_python(const char* module, const std::vector<std::string>& arguments);

// The bytes of a PNG file that shows this SVG.
std::string rasterise(const std::string& svg);

}  // namespace remate::cli
