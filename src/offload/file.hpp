// A nameless file that holds tensors, each in an *extent*: a range that is mapped into memory.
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
  // Throws FileError on failure, as does everything in this header.
  explicit OffloadFile(std::filesystem::path folder);
  OffloadFile(const OffloadFile&) = delete;
  OffloadFile& operator=(const OffloadFile&) = delete;
  ~OffloadFile();

  // Whether the folder is itself in memory, as on tmpfs.
  bool is_in_memory() const;
  // Allocates disk space for `count` more extents of `bytes` in all.
  void reserve(Bytes bytes, std::int64_t count);
  // Announces how much will be stored. Unless the host has room to cache it, each store goes
  // through to the disk, so that the kernel need not reclaim dirty pages in the middle of an op.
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
  // The data is aligned like the address `model`, since an op's rounding may depend on alignment.
  Extent(std::shared_ptr<OffloadFile> file, Bytes size, std::uintptr_t model = 0);
  Extent(const Extent&) = delete;
  Extent& operator=(const Extent&) = delete;
  ~Extent();

  std::byte* data() const { return mapping_ + lead_; }
  // Whether the extent's pages count as in memory.
  bool is_in() const { return is_in_; }

  // These start a transfer without waiting for the disk. `source` must live until `wait` returns.
  void begin_write(const std::byte* source);
  void begin_release();
  void begin_load(bool for_writing);
  // Waits for the latest transfer, and throws any error that it met.
  void wait();

  // Waits for `begin_write`, or makes the whole write if that has not been called or has failed.
  void finish_write(const std::byte* source);
  // Counts the extent's pages as in memory, since they are about to be used.
  void enter() { set_in(true); }
  // Takes the extent's pages out of the process. Their contents stay in the file.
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

// Times stores and loads in the file, on a sample sized for `bytes` of tensors.
Bandwidth measure_bandwidth(const std::shared_ptr<OffloadFile>& file, Bytes bytes);

// Asks the kernel to take back the pages of another file's mapping, such as a checkpoint's.
void page_out(std::byte* data, Bytes size);

}  // namespace remate
