file(GLOB cli_sources CONFIGURE_DEPENDS *.cpp)
add_executable(remate_cli ${cli_sources})
set_target_properties(remate_cli PROPERTIES OUTPUT_NAME remate UNITY_BUILD_BATCH_SIZE 0
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
target_link_libraries(remate_cli PRIVATE remate_core remate_internal)

if(SKBUILD)
  # From the scripts folder to the package, where HiGHS is, in each of pip's layouts.
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import os, sysconfig as s; \
print(*{os.path.relpath(s.get_path('platlib', n), s.get_path('scripts', n)) \
for n in s.get_scheme_names() if n.startswith(('posix', 'deb', 'rpm'))}, '..', sep=';')"
    OUTPUT_VARIABLE package_paths OUTPUT_STRIP_TRAILING_WHITESPACE)
  list(SORT package_paths)
  list(TRANSFORM package_paths REPLACE "(.+)" "$ORIGIN/\\1/remate")
  set_target_properties(remate_cli PROPERTIES INSTALL_RPATH "${package_paths}")
  install(TARGETS remate_cli DESTINATION "${SKBUILD_SCRIPTS_DIR}" COMPONENT wheel)
else()
  install(TARGETS remate_cli)
endif()
