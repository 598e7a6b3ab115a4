// Reads TensorFlow's XSpace message. Its few fields do not warrant a protobuf library.
#include <fmt/format.h>

#include <cstdint>
#include <map>

#include "remate/errors.hpp"
#include "trace/reader.hpp"

namespace remate {
namespace {

// Field numbers.
constexpr int space_plane = 1;
constexpr int plane_name = 2, plane_line = 3, plane_metadata = 4;
constexpr int entry_key = 1, entry_value = 2;
constexpr int metadata_name = 2, metadata_op_type = 4;
constexpr int line_start_ns = 3, line_event = 4;
constexpr int event_metadata = 1, event_offset_ps = 2, event_duration_ps = 3;

class Message {
 public:
  explicit Message(std::string_view bytes) : rest_(bytes) {
    while (!rest_.empty()) {
      const std::uint64_t key = varint();
      const std::uint64_t type = key & 7;
      if (type == 0) {
        numbers_[key >> 3] = varint();
      } else if (type == 2) {
        parts_[key >> 3].push_back(take(varint()));
      } else if (type == 1 || type == 5) {
        take(type == 1 ? 8 : 4);
      } else {
        fail();
      }
    }
  }

  std::uint64_t number(int field) { return numbers_[field]; }
  const std::vector<std::string_view>& parts(int field) { return parts_[field]; }
  std::string_view part(int field) { return parts(field).empty() ? "" : parts(field).back(); }

 private:
  [[noreturn]] static void fail() {
    throw InputError("the file is damaged, or is not a TensorFlow profile (.xplane.pb)");
  }

  std::string_view take(std::uint64_t size) {
    if (size > rest_.size()) fail();
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::uint64_t varint() {
    std::uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const std::uint64_t byte = static_cast<unsigned char>(take(1)[0]);
      value |= (byte & 0x7f) << shift;
      if (byte < 0x80) return value;
    }
    fail();
  }

  std::string_view rest_;
  std::map<std::uint64_t, std::uint64_t> numbers_;
  std::map<std::uint64_t, std::vector<std::string_view>> parts_;
};

// On the host, only ops have a type. On a device, every event is a kernel or a copy.
std::map<std::uint64_t, std::string_view> op_names(Message& plane) {
  const bool on_device = plane.part(plane_name).starts_with("/device:");
  std::map<std::uint64_t, std::string_view> names;
  for (const std::string_view bytes : plane.parts(plane_metadata)) {
    Message entry(bytes);
    Message metadata(entry.part(entry_value));
    const std::string_view name = metadata.part(on_device ? metadata_name : metadata_op_type);
    if (!name.empty()) names[entry.number(entry_key)] = name;
  }
  return names;
}

}  // namespace

std::vector<TimedEvent> read_xplane(std::string_view bytes) {
  std::vector<TimedEvent> events;
  Message space(bytes);
  int track = 0;
  for (const std::string_view plane_bytes : space.parts(space_plane)) {
    Message plane(plane_bytes);
    const auto names = op_names(plane);
    for (const std::string_view line_bytes : plane.parts(plane_line)) {
      Message line(line_bytes);
      ++track;
      for (const std::string_view event_bytes : line.parts(line_event)) {
        Message event(event_bytes);
        const auto name = names.find(event.number(event_metadata));
        if (name == names.end()) continue;
        events.push_back({std::string(name->second), fmt::to_string(track),
                          line.number(line_start_ns) * 1e-3 + event.number(event_offset_ps) * 1e-6,
                          event.number(event_duration_ps) * 1e-6});
      }
    }
  }
  return events;
}

}  // namespace remate
