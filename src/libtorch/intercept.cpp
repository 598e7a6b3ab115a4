// libtorch has no dispatch key for outsiders between autograd and the kernels, so this takes two of
// the keys that it does leave to them. The thread acts as if its tensors were on the spare backend
// PrivateUse3, whose kernels are ours. DeferredInit, which comes before autograd, registers those
// kernels as ops are first met, and catches the ops that have no tensor to choose a backend by.
//
//   linear -> DeferredInit -> autograd for the real device -> addmm -> DeferredInit
//          -> autograd for the real device -> PrivateUse3 -> the interceptor
#include "libtorch/intercept.hpp"

#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <mutex>
#include <unordered_map>

#include "remate/libtorch.hpp"

namespace remate::libtorch {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

constexpr DispatchKey entry_key = DispatchKey::DeferredInit;
constexpr c10::BackendComponent spare_backend = c10::BackendComponent::PrivateUse3Bit;

thread_local const Interceptor* current_interceptor = nullptr;

void intercept(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (current_interceptor == nullptr) {
    throw UnsupportedError("the step calls ops from another thread");
  }
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  const c10::impl::ForceDispatchKeyGuard as_usual(
      keys.included_.remove(entry_key).remove_backend(spare_backend),
      keys.excluded_ | c10::autograd_dispatch_keyset_with_ADInplaceOrView |
          c10::autocast_dispatch_keyset);
  (*current_interceptor)(op, *stack);
}

// An op may decompose or differentiate in its own way on each device.
void run_real_autograd(const c10::OperatorHandle& op, DispatchKeySet keys,
                       torch::jit::Stack* stack) {
  const DispatchKey real =
      c10::getAutogradKeyFromBackend(keys.remove_backend(spare_backend).highestBackendKey());
  const DispatchKey declared = op.hasKernelForDispatchKey(real) ? real : DispatchKey::Autograd;
  if (op.hasKernelForDispatchKey(declared) && op.isKernelFallthroughKernel(declared)) {
    return op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
  }
  op.getComputedKernelForDispatchKey(real).callBoxed(op, keys, stack);
}

// A fallback would not do, since an op's kernel for all backends is preferred to it.
void register_kernels(const c10::OperatorName& name) {
  static std::mutex mutex;
  static std::unordered_map<c10::OperatorName, std::vector<c10::RegistrationHandleRAII>> handles;
  const std::scoped_lock lock(mutex);
  auto& own = handles[name];
  if (!own.empty()) return;
  const auto add = [&](DispatchKey key, c10::KernelFunction kernel) {
    own.push_back(c10::Dispatcher::singleton().registerImpl(name, key, std::move(kernel),
                                                            std::nullopt, nullptr, "Remate"));
  };
  add(DispatchKey::PrivateUse3, c10::KernelFunction::makeFromBoxedFunction<&intercept>());
  add(DispatchKey::AutogradPrivateUse3,
      c10::KernelFunction::makeFromBoxedFunction<&run_real_autograd>());
}

bool has_tensor(const c10::IValue& argument) {
  if (argument.isList()) return std::ranges::any_of(argument.toListRef(), has_tensor);
  return argument.isTensor() && argument.toTensor().defined();
}

void enter(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const DispatchKeySet kernels(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  // A tensor that is not dense has no kernel of ours either, and the interceptor refuses it.
  if (std::ranges::none_of(arguments, has_tensor) ||
      (keys & kernels).highestFunctionalityKey() != DispatchKey::Dense) {
    return intercept(op, stack);
  }
  register_kernels(op.operator_name());
  op.redispatchBoxed(keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, entry_key), stack);
}

void take_keys() {
  static const torch::Library library = [] {
    for (const DispatchKey key : {entry_key, DispatchKey::PrivateUse3}) {
      if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(key)) {
        throw UnsupportedError(c10::str("another library has taken the dispatch key ", key,
                                        ", which Remate needs: train in a process without it"));
      }
    }
    torch::Library made(torch::Library::IMPL, "_", entry_key, __FILE__, __LINE__);
    made.fallback(torch::CppFunction::makeFromBoxedFunction<&enter>());
    return made;
  }();
}

}  // namespace

void run_intercepted(const std::function<void()>& function, const Interceptor& interceptor) {
  take_keys();
  const auto restore = c10::make_scope_exit(
      [outer = std::exchange(current_interceptor, &interceptor)] { current_interceptor = outer; });
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  const c10::impl::ForceDispatchKeyGuard intercepting(
      keys.included_.add(entry_key) | DispatchKeySet(spare_backend), keys.excluded_);
  function();
}

}  // namespace remate::libtorch
