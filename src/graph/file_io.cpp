#include "graph/file_io.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <memory>
#include <system_error>
#include <vector>

#include "graph/limits.hpp"
#include "graph/text.hpp"
#include "remate/errors.hpp"

namespace remate {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_system(const fs::path& path, const char* action, int error_number) {
  throw FileError(fmt::format("{}: cannot {}: {}", display_name(path), action,
                              std::generic_category().message(error_number)),
                  error_number);
}

[[noreturn]] void fail_content(const fs::path& path, std::string_view fault) {
  throw InputError(fmt::format("{}: {}", display_name(path), fault));
}

// zlib passes a file through unchanged unless it starts as gzip does.
std::string read_unpacked(const fs::path& path) {
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> file(
      path == "-" ? gzdopen(dup(STDIN_FILENO), "rb") : gzopen(path.c_str(), "rbe"), &gzclose);
  if (!file) fail_system(path, "read", errno);
  std::string content;
  std::vector<char> block(1 << 16);
  int status = Z_OK;  // looked at after each read, because the next one may clear it
  for (int count = 1; count > 0 && status == Z_OK;) {
    count = std::max(0, gzread(file.get(), block.data(), block.size()));
    gzerror(file.get(), &status);
    if (content.size() + count > max_file_bytes) {
      fail_content(path, "the content is over the limit of " + format_bytes(max_file_bytes));
    }
    content.append(block.data(), count);
  }
  if (status == Z_ERRNO) fail_system(path, "read", errno);
  if (status == Z_BUF_ERROR) fail_content(path, "the gzip data is truncated");
  if (status != Z_OK) fail_content(path, "the gzip data is damaged");
  return content;
}

void append_utf8(std::string& text, char32_t code) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  const int trailing = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>((0xff80 >> trailing) | (code >> (6 * trailing)));
  for (int shift = 6 * (trailing - 1); shift >= 0; shift -= 6) {
    text += static_cast<char>(0x80 | ((code >> shift) & 0x3f));
  }
}

std::string from_utf16(std::string_view bytes, bool big_endian) {
  const auto unit = [&](std::size_t at) -> char32_t {
    const auto first = static_cast<unsigned char>(bytes[at]);
    const auto second = static_cast<unsigned char>(bytes[at + 1]);
    return big_endian ? first << 8 | second : second << 8 | first;
  };
  std::string text;
  for (std::size_t at = 0; at + 1 < bytes.size(); at += 2) {
    char32_t code = unit(at);
    if (code >> 10 == 0x36 && at + 3 < bytes.size() && unit(at + 2) >> 10 == 0x37) {
      at += 2;
      code = 0x10000 + ((code & 0x3ff) << 10) + (unit(at) & 0x3ff);
    }
    append_utf8(text, code);
  }
  return text;
}

// Closes the descriptor, and returns errno or 0.
int write_and_close(int descriptor, std::string_view text, bool gzip) {
  errno = 0;
  gzFile file = gzdopen(dup(descriptor), gzip ? "wb" : "wbT");
  bool written = file != nullptr && gzfwrite(text.data(), 1, text.size(), file) == text.size();
  written = gzclose(file) == Z_OK && written;
  // Pipes and terminals cannot be synced.
  written = written && (fsync(descriptor) == 0 || errno == EINVAL || errno == ENOTSUP);
  const int error_number = errno != 0 ? errno : EIO;
  close(descriptor);
  return written ? 0 : error_number;
}

}  // namespace

std::string read_text(const fs::path& path) {
  std::string text = read_unpacked(path);
  if (text.size() >= 2) {
    if (text.starts_with("\xff\xfe") || (text[0] != 0 && text[1] == 0)) {
      text = from_utf16(text, false);
    } else if (text.starts_with("\xfe\xff") || (text[0] == 0 && text[1] != 0)) {
      text = from_utf16(text, true);
    }
  }
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  return text;
}

void write_text(const fs::path& path, std::string_view text) {
  const bool gzip = path.extension() == ".gz";
  struct stat old {};
  const bool exists = stat(path.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) {  // a device or a pipe must not be replaced
    const int descriptor = open(path.c_str(), O_WRONLY | O_CLOEXEC);
    const int error_number = descriptor < 0 ? errno : write_and_close(descriptor, text, gzip);
    if (error_number != 0) fail_system(path, "write", error_number);
    return;
  }

  static std::atomic<int> serial = 0;
  const fs::path target = exists ? fs::canonical(path) : path;  // a link keeps pointing at it
  const fs::path draft = target.parent_path() / fmt::format(".remate-{}-{}", getpid(), serial++);
  const int descriptor = open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0) fail_system(path, "write", errno);
  if (exists) fchmod(descriptor, old.st_mode & 0777);
  int error_number = write_and_close(descriptor, text, gzip);
  if (error_number == 0 && rename(draft.c_str(), target.c_str()) != 0) error_number = errno;
  if (error_number != 0) {
    unlink(draft.c_str());
    fail_system(path, "write", error_number);
  }
}

std::string display_name(const fs::path& path) {
  return path == "-" ? "standard input" : printable(path.string());
}

}  // namespace remate
