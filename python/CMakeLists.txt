find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS NOMINSIZE ${binding_sources})
set_target_properties(_core PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS binding_sources)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME folder)
  set_source_files_properties("${source}" PROPERTIES UNITY_GROUP "${folder}")
endforeach()
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD OFF)
target_link_libraries(_core PRIVATE remate_core remate_internal)
if(LINUX)
  # The frameworks carry their own fmt; ours must not meet them.
  target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN")  # where HiGHS is
endif()
install(TARGETS _core LIBRARY DESTINATION remate COMPONENT wheel)
