// Hands a thread's ops to a function, after autograd has seen them and before any kernel runs.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>

namespace remate::libtorch {

// It replaces the op's arguments on the stack with its results. Its own ops run as usual.
using Interceptor = std::function<void(const c10::OperatorHandle&, torch::jit::Stack&)>;

void run_intercepted(const std::function<void()>& function, const Interceptor& interceptor);

}  // namespace remate::libtorch
