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

// Reads a message's fields in turn, and stores none.
class Fields {
 public:
  explicit Fields(std::string_view bytes) : rest_(bytes) {}

  // Moves to the next field with this number, if there is one.
  bool next(std::uint64_t field) {
    while (!rest_.empty()) {
      const std::uint64_t key = varint();
      const std::uint64_t type = key & 7;
      if (type != 0 && type != 1 && type != 2 && type != 5) fail();
      const std::uint64_t number = type == 1 ? 8 : type == 5 ? 4 : varint();
      const std::string_view part = take(type == 0 ? 0 : number);
      if (key >> 3 != field) continue;
      number_ = type == 0 ? number : 0;
      part_ = part;
      return true;
    }
    return false;
  }

  std::uint64_t number() const { return number_; }
  std::string_view part() const { return part_; }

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
  std::uint64_t number_ = 0;
  std::string_view part_;
};

// Of a field that is given twice the last counts, and an absent one is 0 or empty.
Fields last(std::string_view message, int field) {
  Fields fields(message);
  while (fields.next(field)) {
  }
  return fields;
}

// On the host, only ops have a type. On a device, every event is a kernel or a copy.
std::map<std::uint64_t, std::string_view> op_names(std::string_view plane) {
  const bool on_device = last(plane, plane_name).part().starts_with("/device:");
  std::map<std::uint64_t, std::string_view> names;
  for (Fields entry(plane); entry.next(plane_metadata);) {
    const std::string_view metadata = last(entry.part(), entry_value).part();
    const auto name = last(metadata, on_device ? metadata_name : metadata_op_type).part();
    if (!name.empty()) names[last(entry.part(), entry_key).number()] = name;
  }
  return names;
}

}  // namespace

std::vector<TimedEvent> read_xplane(std::string_view bytes) {
  std::vector<TimedEvent> events;
  std::size_t held_bytes = 0;
  int track = 0;
  for (Fields plane(bytes); plane.next(space_plane);) {
    const auto names = op_names(plane.part());
    for (Fields line(plane.part()); line.next(plane_line);) {
      ++track;
      const double start = last(line.part(), line_start_ns).number() * 1e-3;
      for (Fields event(line.part()); event.next(line_event);) {
        const auto name = names.find(last(event.part(), event_metadata).number());
        if (name == names.end()) continue;
        events.push_back({std::string(name->second), fmt::to_string(track),
                          start + last(event.part(), event_offset_ps).number() * 1e-6,
                          last(event.part(), event_duration_ps).number() * 1e-6});
        count_event(events.back(), held_bytes);
      }
    }
  }
  return events;
}

}  // namespace remate
