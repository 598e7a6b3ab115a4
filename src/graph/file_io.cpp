#include "graph/file_io.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <iconv.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdint>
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

std::string from_utf16(const fs::path& path, std::string bytes, const char* encoding) {
  std::string text(2 * bytes.size(), '\0');
  char* next_in = bytes.data();
  char* next_out = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<std::intptr_t>(converter) == -1) fail_system(path, "decode UTF-16", errno);
  iconv(converter, &next_in, &unread, &next_out, &room);
  iconv_close(converter);
  if (unread > 0) fail_content(path, "the file is neither UTF-8 nor valid UTF-16");
  text.resize(text.size() - room);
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
      text = from_utf16(path, std::move(text), "UTF-16LE");
    } else if (text.starts_with("\xfe\xff") || (text[0] == 0 && text[1] != 0)) {
      text = from_utf16(path, std::move(text), "UTF-16BE");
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
