#include "offload/file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <linux/magic.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <thread>
#include <unordered_set>
#include <utility>

#include "graph/text.hpp"
#include "remate/errors.hpp"
#include "runtime/heap.hpp"
#include "runtime/host_memory.hpp"

namespace remate {
namespace {

// These madvise flags are newer than the oldest supported headers. An older kernel declines them.
constexpr int advise_page_out = 21, advise_populate_read = 22, advise_populate_write = 23;
constexpr Bytes widest_vector = 64;
constexpr Bytes huge_page = 2 << 20;
// The time that one move costs the training thread.
constexpr double move_seconds = 6e-5;

Bytes page_size() {
  return sysconf(_SC_PAGESIZE);
}

Bytes whole_pages(Bytes bytes) {
  return (bytes + page_size() - 1) / page_size() * page_size();
}

// The kernel maps and writes an aligned range in large pages, which is many times faster.
Bytes alignment_for(Bytes length) {
  return std::clamp<Bytes>(std::bit_floor<std::uint64_t>(length), page_size(), huge_page);
}

// Returns the error's number, or 0.
template <typename Transfer, typename Byte>
int transfer_all(Transfer transfer, int descriptor, Byte* data, Bytes size, Bytes offset) {
  for (Bytes done = 0; done < size;) {
    const ssize_t count = transfer(descriptor, data + done, size - done, offset + done);
    if (count == 0) return EIO;
    if (count < 0 && errno != EINTR) return errno;
    done += std::max<Bytes>(0, count);
  }
  return 0;
}

}  // namespace

// Runs jobs in order on a thread of its own.
class JobQueue {
 public:
  std::future<void> add(std::function<void()> job) {
    const std::scoped_lock lock(mutex_);
    wake_.notify_one();
    return jobs_.emplace_back(std::move(job)).get_future();
  }

 private:
  void work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (wake_.wait(lock, stop, [this] { return !jobs_.empty(); })) {
      std::packaged_task<void()> job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      job();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<std::packaged_task<void()>> jobs_;
  std::jthread thread_{[this](const std::stop_token& stop) { work(stop); }};
};

OffloadFile::OffloadFile(std::filesystem::path folder)
    : folder_(std::move(folder)),
      process_(getpid()),
      loads_(std::make_unique<JobQueue>()),
      stores_(std::make_unique<JobQueue>()) {
  std::string name = folder_ / ".remate-XXXXXX";
  descriptor_ = mkostemp(name.data(), O_CLOEXEC);  // only its owner may read it
  if (descriptor_ < 0) fail("make a file", errno);
  unlink(name.c_str());
}

OffloadFile::~OffloadFile() {
  close(descriptor_);
  if (!is_forked()) return;
  // A forked process does not have the queues' threads, so it cannot join them.
  std::ignore = loads_.release();
  std::ignore = stores_.release();
}

bool OffloadFile::is_forked() const {
  return getpid() != process_;
}

void OffloadFile::fail(std::string_view action, int error) const {
  throw FileError(fmt::format("Remate cannot {} in the offload folder {}: {}", action,
                              quote(folder_.string()), std::generic_category().message(error)),
                  error);
}

bool OffloadFile::is_in_memory() const {
  struct statfs facts {};
  return fstatfs(descriptor_, &facts) == 0 && facts.f_type == TMPFS_MAGIC;
}

void OffloadFile::expect(Bytes bytes) {
  is_cached_ = free_host_bytes() / 2 > bytes;
}

// A write to a mapping cannot report a full disk, so the space is taken first.
void OffloadFile::grow(Bytes length) {
  int error = EINTR;
  while (error == EINTR) error = posix_fallocate(descriptor_, size_, length);
  if (error != 0) {
    std::ignore = ftruncate(descriptor_, size_);  // the failed call may have filled the disk
    fail(fmt::format("store {} more", format_bytes(length)), error);
  }
  give_back(size_, length);
  size_ += length;
}

void OffloadFile::reserve(Bytes bytes, std::int64_t count) {
  const std::scoped_lock lock(mutex_);
  const Bytes length =
      whole_pages(bytes + std::min(bytes, huge_page * count)) + 4 * page_size() * count;
  const auto is_enough = [&](const auto& range) { return range.second >= length; };
  if (length > 0 && std::ranges::none_of(unused_, is_enough)) grow(length);
}

Bytes OffloadFile::take(Bytes length) {
  if (is_forked()) fail("offload after a fork", EPERM);
  const std::scoped_lock lock(mutex_);
  const Bytes unit = alignment_for(length);
  const auto start_in = [unit](const auto& range) {
    return (range.first + unit - 1) / unit * unit;
  };
  auto found = std::ranges::find_if(unused_, [&](const auto& range) {
    return start_in(range) + length <= range.first + range.second;
  });
  if (found == unused_.end()) {
    grow(length + unit - page_size());
    found = std::prev(unused_.end());
  }
  const auto [first, room] = *found;
  const Bytes offset = start_in(*found);
  unused_.erase(found);
  if (offset > first) unused_[first] = offset - first;
  if (first + room > offset + length) unused_[offset + length] = first + room - offset - length;
  return offset;
}

void OffloadFile::give_back(Bytes offset, Bytes length) {
  if (const auto next = unused_.extract(offset + length)) length += next.mapped();
  if (auto before = unused_.lower_bound(offset); before != unused_.begin()) {
    if (--before; before->first + before->second == offset) {
      before->second += length;
      return;
    }
  }
  unused_[offset] = length;
}

// Lists the live extents so that a forked child can remap them privately. Its writes would
// otherwise reach the parent's weights.
void Extent::track(const Extent* extent, bool is_alive) {
  static auto* const mutex = new std::mutex;
  static auto* const living = new std::unordered_set<const Extent*>;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { mutex->lock(); }, [] { mutex->unlock(); },
                     [] {
                       for (const Extent* each : *living) {
                         std::ignore = mmap(each->mapping_, each->length_, PROT_READ | PROT_WRITE,
                                            MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
                                            each->file_->descriptor_, each->offset_);
                       }
                       living->clear();
                       mutex->unlock();
                     });
  const std::scoped_lock lock(*mutex);
  if (is_alive) {
    living->insert(extent);
  } else {
    living->erase(extent);
  }
}

// A page between two extents keeps the kernel from joining their mappings, and paging in both.
Extent::Extent(std::shared_ptr<OffloadFile> file, Bytes size, std::uintptr_t model)
    : file_(std::move(file)),
      size_(size),
      lead_(model % widest_vector),
      length_(whole_pages(lead_ + size)),
      offset_(file_->take(length_ + page_size())) {
  void* const mapping =
      mmap(nullptr, length_, PROT_READ | PROT_WRITE, MAP_SHARED, file_->descriptor_, offset_);
  if (mapping == MAP_FAILED) {
    const int error = errno;
    const std::scoped_lock lock(file_->mutex_);
    file_->give_back(offset_, length_ + page_size());
    file_->fail(fmt::format("map {}", format_bytes(size)), error);
  }
  mapping_ = static_cast<std::byte*>(mapping);
  if (length_ >= huge_page) madvise(mapping_, length_, MADV_HUGEPAGE);
  track(this, true);
}

Extent::~Extent() {
  if (file_->is_forked()) return;
  if (job_.valid()) job_.wait();
  track(this, false);
  munmap(mapping_, length_);
  set_in(false);
  const std::scoped_lock lock(file_->mutex_);
  file_->give_back(offset_, length_ + page_size());
}

void Extent::set_in(bool is_in) {
  if (std::exchange(is_in_, is_in) != is_in) note_paged(is_in ? size_ : -size_);
}

void Extent::wait() {
  if (file_->is_forked()) file_->fail("offload after a fork", EPERM);
  is_writing_ = false;
  if (job_.valid()) std::exchange(job_, {}).get();
}

void Extent::begin(JobQueue& queue, std::function<void()> job) {
  wait();
  job_ = queue.add(std::move(job));
}

void Extent::begin_write(const std::byte* source) {
  begin(*file_->stores_, [this, source] {
    if (const int error =
            transfer_all(pwrite, file_->descriptor_, source, size_, offset_ + lead_)) {
      file_->fail("write", error);
    }
    drop_pages();
  });
  is_writing_ = true;
}

void Extent::finish_write(const std::byte* source) {
  if (!is_writing_) begin_write(source);
  wait();
}

void Extent::drop_pages() const {
  madvise(mapping_, length_, MADV_DONTNEED);
  if (file_->is_cached_) return;
  constexpr unsigned whole_write =
      SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
  if (sync_file_range(file_->descriptor_, offset_, length_, whole_write) != 0) {
    file_->fail("write", errno);
  }
  posix_fadvise(file_->descriptor_, offset_, length_, POSIX_FADV_DONTNEED);
}

// If the file is cached, a release or a load takes less time than waking another thread would.
void Extent::begin_release() {
  if (!file_->is_cached_) begin(*file_->stores_, [this] { drop_pages(); });
}

void Extent::begin_load(bool for_writing) {
  enter();
  const auto populate = [this, for_writing] {
    const int advice = for_writing ? advise_populate_write : advise_populate_read;
    if (madvise(mapping_, length_, advice) != 0 && errno == EFAULT) file_->fail("read", EIO);
  };
  file_->is_cached_ ? populate() : begin(*file_->loads_, populate);
}

void Extent::release() {
  wait();
  drop_pages();
  set_in(false);
}

void Extent::read(std::byte* target) {
  wait();
  if (const int error = transfer_all(pread, file_->descriptor_, target, size_, offset_ + lead_)) {
    file_->fail("read", error);
  }
}

Bandwidth measure_bandwidth(const std::shared_ptr<OffloadFile>& file, Bytes bytes) {
  const Bytes size = std::clamp<Bytes>(bytes / 16, 256 << 10, 16 << 20);
  const std::vector<std::byte> source(size, std::byte{1});
  Extent extent(file, size);
  const auto seconds_of = [](const auto& work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    return std::max(1e-9, taken.count());
  };
  const auto release = [&] { extent.release(); };
  Bandwidth found{.latency = move_seconds, .copy_cost = 1};
  for (int round = 0; round < 3; ++round) {
    extent.finish_write(source.data());
    found.load = std::max(found.load, size / seconds_of([&] {
                                        extent.begin_load(false);
                                        extent.wait();
                                      }));
    found.release = std::max(found.release, size / seconds_of(release));
    extent.begin_load(true);
    extent.wait();
    // The copy is made on another thread, but on a processor that the ops would have used.
    const auto copy = [&] { std::ranges::copy(source, extent.data()); };
    found.copy_cost = std::min(found.copy_cost, seconds_of(copy) / size);
    found.store = std::max(found.store, size / seconds_of(release));
  }
  return found;
}

void page_out(std::byte* data, Bytes size) {
  const Bytes lead = reinterpret_cast<std::uintptr_t>(data) % page_size();
  madvise(data - lead, lead + size, advise_page_out);
}

}  // namespace remate
