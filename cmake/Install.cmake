# The package that find_package(remate) finds. The wheel is another component, and leaves it out.

include(CMakePackageConfigHelpers)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME development)
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/remate")

install(TARGETS remate_core EXPORT remate INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/remate TYPE INCLUDE)
install(EXPORT remate NAMESPACE remate:: FILE core.cmake DESTINATION "${package_folder}")
if(REMATE_BUILD_LIBTORCH)
  install(TARGETS remate_libtorch EXPORT remate_libtorch)
  install(EXPORT remate_libtorch NAMESPACE remate:: FILE libtorch.cmake
    DESTINATION "${package_folder}")
  install(FILES cmake/Torch.cmake DESTINATION "${package_folder}")
endif()

configure_file(cmake/remate-config.cmake.in remate-config.cmake @ONLY)
write_basic_package_version_file(remate-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/remate-config.cmake"
  "${PROJECT_BINARY_DIR}/remate-config-version.cmake" DESTINATION "${package_folder}")
