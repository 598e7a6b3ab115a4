#include "python.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>

#include "remate/errors.hpp"

namespace remate::cli {

void exec_python(const char* module, const std::vector<std::string>& arguments) {
  const std::filesystem::path beside =
      std::filesystem::read_symlink("/proc/self/exe").parent_path() / "python3";
  for (const char* python : {beside.c_str(), "python3"}) {
    // With -P, no module is taken from the current folder, which may be a model's.
    std::vector<const char*> words{python, "-P", "-m", module};
    for (const std::string& each : arguments) words.push_back(each.c_str());
    words.push_back(nullptr);
    execvp(python, const_cast<char* const*>(words.data()));
  }
}

std::string rasterise(const std::string& svg) {
  using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;
  const File input(std::tmpfile(), std::fclose);
  const File output(std::tmpfile(), std::fclose);
  if (!input || !output ||
      pwrite(fileno(input.get()), svg.data(), svg.size(), 0) != std::ssize(svg)) {
    throw FileError("cannot write a temporary file for the PNG", errno);
  }
  const pid_t child = fork();
  if (child == 0) {
    dup2(fileno(input.get()), STDIN_FILENO);
    dup2(fileno(output.get()), STDOUT_FILENO);
    exec_python("remate._png", {});
    _exit(1);
  }
  int status = 1;
  if (child < 0 || waitpid(child, &status, 0) != child || status != 0) {
    throw InputError("a PNG needs Python with Remate's package: pip install it, or ask for .svg");
  }
  std::string png(lseek(fileno(output.get()), 0, SEEK_END), '\0');
  if (pread(fileno(output.get()), png.data(), png.size(), 0) != std::ssize(png)) {
    throw FileError("cannot read the PNG's temporary file", errno);
  }
  return png;
}

}  // namespace remate::cli
