// A nameless file that holds tensors, each mapped at an address of its own.
//
// A tensor that lives in an extent is always whole and current, since the kernel pages it in on
// demand and knows which pages have changed. Loads and stores only decide when that happens.
#pragma once

#include <cstddef>
#include <filesystem>
#include <future>
#include <map>
#include <memory>
#include <mutex>

#include "remate/graph.hpp"

namespace remate {

class JobQueue;

class OffloadFile {
 public:
  // Like everything here, it throws FileError.
  explicit OffloadFile(std::filesystem::path folder);
  OffloadFile(const OffloadFile&) = delete;
  OffloadFile& operator=(const OffloadFile&) = delete;
  ~OffloadFile();

  // Whether the folder is itself in memory, as on tmpfs.
  bool is_in_memory() const;
  // Takes the disk space for so many more bytes in so many extents.
  void reserve(Bytes bytes, std::int64_t count);
  // Unless the host has room to cache so much, each store goes through to the disk. Otherwise the
  // kernel would have to reclaim dirty pages in the middle of an op.
  void expect(Bytes bytes);
  bool is_cached() const { return is_cached_; }

 private:
  friend class Extent;

  Bytes take(Bytes length);
  void give_back(Bytes offset, Bytes length);
  void grow(Bytes length);
  bool is_forked() const;
  [[noreturn]] void fail(std::string_view action, int error) const;

  std::filesystem::path folder_;
  int descriptor_ = -1;
  int process_;
  bool is_cached_ = true;
  std::mutex mutex_;
  Bytes size_ = 0;
  std::map<Bytes, Bytes> unused_;  // lengths by offset
  std::unique_ptr<JobQueue> loads_, stores_;
};

class Extent {
 public:
  // Its address is aligned like `model`, since a kernel's rounding may depend on that.
  Extent(std::shared_ptr<OffloadFile> file, Bytes size, std::uintptr_t model = 0);
  Extent(const Extent&) = delete;
  Extent& operator=(const Extent&) = delete;
  ~Extent();

  std::byte* data() const { return mapping_ + lead_; }
  // Whether its pages count as in memory.
  bool is_in() const { return is_in_; }

  // Each of these returns at once. The source must stay until `wait` has returned.
  void begin_write(const std::byte* source);
  void begin_release();
  void begin_load(bool for_writing);
  // Throws what the latest of them ran into.
  void wait();

  // Waits for `begin_write`, or makes the whole write if that has not been called or has failed.
  void finish_write(const std::byte* source);
  // Its pages are about to be used.
  void enter() { set_in(true); }
  // Takes its pages out of the process. Their contents stay.
  void release();
  void read(std::byte* target);

 private:
  void begin(JobQueue& queue, std::function<void()> job);
  void drop_pages() const;
  void set_in(bool is_in);
  static void track(const Extent* extent, bool is_alive);

  std::shared_ptr<OffloadFile> file_;
  Bytes size_, lead_, length_, offset_;
  std::byte* mapping_ = nullptr;
  bool is_in_ = false;
  bool is_writing_ = false;
  std::future<void> job_;
};

// Times stores and loads in the file, with a probe that suits so many bytes of tensors.
Bandwidth measure_bandwidth(const std::shared_ptr<OffloadFile>& file, Bytes bytes);

// Asks the kernel to take back the pages of another file's mapping, such as a checkpoint's.
void page_out(std::byte* data, Bytes size);

}  // namespace remate
