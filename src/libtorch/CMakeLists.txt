list(TRANSFORM python_paths APPEND /torch OUTPUT_VARIABLE remate_torch_hint)
include("${PROJECT_SOURCE_DIR}/cmake/Torch.cmake")

file(GLOB libtorch_sources CONFIGURE_DEPENDS *.cpp)
add_library(remate_libtorch STATIC ${libtorch_sources})
add_library(remate::libtorch ALIAS remate_libtorch)
set_target_properties(remate_libtorch PROPERTIES EXPORT_NAME libtorch UNITY_BUILD_BATCH_SIZE 0)
# Not remate_internal: libtorch's headers need the fmt that comes with them.
target_include_directories(remate_libtorch PRIVATE ..)
target_compile_options(remate_libtorch PRIVATE
  $<TARGET_PROPERTY:remate_internal,INTERFACE_COMPILE_OPTIONS>)
target_link_libraries(remate_libtorch PUBLIC remate_core remate::torch)

add_executable(remate_libtorch_benchmark EXCLUDE_FROM_ALL
  "${PROJECT_SOURCE_DIR}/benchmarks/libtorch_step.cpp")
target_link_libraries(remate_libtorch_benchmark PRIVATE remate::libtorch)
