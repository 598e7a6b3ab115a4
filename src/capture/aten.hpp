// What the schemas of ATen's ops do not say. PyTorch and libtorch both need it.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace remate {

// The ops that read only their input's layout, each with the value that it fills in, if any. As
// they stand they would keep the input's storage needed.
const std::map<std::string, std::optional<int>>& aten_fillers();

// Whether the op, in training, writes to its arguments running_mean and running_var.
bool hides_statistics(std::string_view kind);

}  // namespace remate
