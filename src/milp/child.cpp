#include "milp/child.hpp"

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/prctl.h>
#endif

#include <cerrno>
#include <csignal>
#include <cstring>
#include <string>
#include <system_error>
#include <vector>

#include "remate/errors.hpp"

namespace remate {
namespace {

constexpr int poll_milliseconds = 10;

// A message is its length and then its numbers. This length says that the work is done.
constexpr double end_mark = -1;

[[noreturn]] void fail_to_start(int error_number) {
  throw Error("cannot start a process for HiGHS: " + std::generic_category().message(error_number));
}

void write_all(int descriptor, std::span<const double> numbers) {
  for (std::span<const std::byte> rest = std::as_bytes(numbers); !rest.empty();) {
    const ssize_t count = write(descriptor, rest.data(), rest.size());
    if (count < 0 && errno != EINTR) _exit(1);
    if (count > 0) rest = rest.subspan(count);
  }
}

[[noreturn]] void be_child(const std::function<void(const Send&)>& work, int descriptor,
                           pid_t parent) {
#ifdef __linux__
  prctl(PR_SET_PDEATHSIG, SIGKILL);
#endif
  if (getppid() != parent) _exit(1);
  std::signal(SIGINT, SIG_IGN);  // Ctrl-C is for the parent to handle
  std::signal(SIGTERM, SIG_DFL);
  try {
    work([&](std::span<const double> message) {
      const auto length = static_cast<double>(message.size());
      write_all(descriptor, {&length, 1});
      write_all(descriptor, message);
    });
    write_all(descriptor, {&end_mark, 1});
  } catch (...) {
    _exit(1);
  }
  _exit(0);  // no destructors and no flushing: those are the parent's
}

class Child {
 public:
  explicit Child(const std::function<void(const Send&)>& work) {
    int ends[2];
    if (pipe(ends) != 0) fail_to_start(errno);
    const pid_t parent = getpid();
    id_ = fork();
    if (id_ == 0) {
      close(ends[0]);
      be_child(work, ends[1], parent);
    }
    const int error_number = errno;
    close(ends[1]);
    descriptor_ = ends[0];
    if (id_ > 0) return;
    close(descriptor_);
    fail_to_start(error_number);
  }

  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  ~Child() {
    close(descriptor_);
    if (has_ended()) return;
    kill(id_, SIGKILL);
    while (waitpid(id_, nullptr, 0) < 0 && errno == EINTR) {
    }
  }

  // Waits briefly for more, and returns false if no more can come.
  bool read_into(std::vector<char>& bytes) {
    // Another thread's child may have inherited the pipe, so the end of the data is no sure sign.
    const bool ended = has_ended();
    pollfd waiting{.fd = descriptor_, .events = POLLIN};
    if (poll(&waiting, 1, poll_milliseconds) <= 0) return !ended;
    std::vector<char> block(1 << 16);
    const ssize_t count = read(descriptor_, block.data(), block.size());
    if (count > 0) bytes.insert(bytes.end(), block.begin(), block.begin() + count);
    return count > 0 || (count < 0 && errno == EINTR);
  }

 private:
  bool has_ended() {
    ended_ = ended_ || waitpid(id_, nullptr, WNOHANG) != 0;
    return ended_;
  }

  pid_t id_ = 0;
  int descriptor_ = -1;
  bool ended_ = false;
};

}  // namespace

bool run_in_child(const std::function<void(const Send&)>& work, const Send& receive,
                  const std::function<bool()>& should_stop) {
  if (should_stop()) return false;
  Child child(work);
  std::vector<char> bytes;
  while (child.read_into(bytes)) {
    for (double length = 0; bytes.size() >= sizeof length;) {
      std::memcpy(&length, bytes.data(), sizeof length);
      if (length == end_mark) return true;
      const auto size = static_cast<std::size_t>(length + 1) * sizeof length;
      if (bytes.size() < size) break;
      std::vector<double> numbers(size / sizeof length);
      std::memcpy(numbers.data(), bytes.data(), size);
      bytes.erase(bytes.begin(), bytes.begin() + static_cast<std::ptrdiff_t>(size));
      receive(std::span(numbers).subspan(1));
    }
    if (should_stop()) return false;
  }
  throw Error("HiGHS failed or ran out of memory: use solver 'auto', without proving");
}

}  // namespace remate
