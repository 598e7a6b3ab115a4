# Defines remate::torch. A project that has called find_package(Torch) gets that very libtorch.
# Otherwise this finds the CPU libraries itself, since Torch's own package asks for a CUDA compiler
# wherever libtorch was built with one, as the torch on PyPI is.

if(TARGET remate::torch)
  return()
endif()
add_library(remate::torch INTERFACE IMPORTED GLOBAL)
if(TARGET torch)
  target_link_libraries(remate::torch INTERFACE torch)
  return()
endif()

set(torch_header include/torch/csrc/api/include/torch/torch.h)
find_path(REMATE_TORCH_ROOT ${torch_header} DOC "The folder with libtorch's include and lib"
  PATHS ${Torch_ROOT} ${CMAKE_PREFIX_PATH} ${remate_torch_hint} NO_DEFAULT_PATH)
if(NOT EXISTS "${REMATE_TORCH_ROOT}/${torch_header}")
  message(FATAL_ERROR "No libtorch was found. Set REMATE_TORCH_ROOT to its folder, or to that of "
    "Python's torch package.")
endif()
target_include_directories(remate::torch INTERFACE
  "${REMATE_TORCH_ROOT}/include" "${REMATE_TORCH_ROOT}/include/torch/csrc/api/include")
foreach(name torch_cpu c10)
  find_library(remate_${name} ${name} PATHS "${REMATE_TORCH_ROOT}/lib"
    NO_DEFAULT_PATH NO_CACHE REQUIRED)
  target_link_libraries(remate::torch INTERFACE "${remate_${name}}")
endforeach()
