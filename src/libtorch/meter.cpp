// Reads peak memory from libtorch's allocators.
#include <ATen/Context.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/csrc/profiler/orchestration/observer.h>
#include <torch/cuda.h>

#include <chrono>
#include <mutex>

#include "remate/libtorch.hpp"
#include "runtime/allocations.hpp"

namespace remate::libtorch {
namespace {

namespace profiler = torch::profiler::impl;

// Collects the allocators' events. They report to whatever is in the profiler's thread-local slot,
// and libtorch casts that to a profiler state, so this class must be one.
class Listener : public profiler::ProfilerStateBase {
 public:
  Listener(at::Device device, c10::MemoryReportingInfoBase* outer)
      : ProfilerStateBase(profiler::ProfilerConfig(profiler::ProfilerState::Disabled)),
        device_(device),
        outer_(outer) {}

  bool memoryProfilingEnabled() const override { return true; }
  profiler::ActiveProfilerType profilerType() override {
    return profiler::ActiveProfilerType::NONE;
  }

  void reportMemoryUsage(void* address, std::int64_t change, std::size_t allocated,
                         std::size_t reserved, c10::Device device) override {
    if (outer_ != nullptr) outer_->reportMemoryUsage(address, change, allocated, reserved, device);
    if (device.type() != device_.type() || (device_.has_index() && device != device_)) return;
    const std::scoped_lock lock(state_mutex_);
    events_.push_back({reinterpret_cast<std::uintptr_t>(address), change});
  }

  Bytes peak_bytes() const { return replay_allocations(events_).peak_bytes; }

 private:
  at::Device device_;
  c10::MemoryReportingInfoBase* outer_;
  std::vector<AllocatorEvent> events_;
};

void synchronize(at::Device device) {
  if (device.is_cuda()) torch::cuda::synchronize(device.index());
}

}  // namespace

Measurement measure(const std::function<void()>& function, at::Device device) {
  auto* outer = dynamic_cast<c10::MemoryReportingInfoBase*>(
      c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PROFILER_STATE));
  const auto listener = std::make_shared<Listener>(device, outer);
  const c10::DebugInfoGuard listening(c10::DebugInfoKind::PROFILER_STATE, listener);
  synchronize(device);
  const auto start = std::chrono::steady_clock::now();
  function();
  synchronize(device);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  return {listener->peak_bytes(), taken.count()};
}

}  // namespace remate::libtorch
