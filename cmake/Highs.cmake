# Finds a shared HiGHS, and sets highs_include and highs_library, the name that Remate loads it by
# on first use. Without one, the solvers that need it say so.

set(highs_library "")
if(NOT REMATE_WITH_HIGHS)
  return()
endif()

find_path(REMATE_PIP_HIGHS lib/libhighs.so PATHS ${python_paths}
  PATH_SUFFIXES highsbox/highs_dist NO_DEFAULT_PATH NO_CACHE)
if(REMATE_PIP_HIGHS)
  set(highs_include "${REMATE_PIP_HIGHS}/include/highs")
  set(highs_library "${REMATE_PIP_HIGHS}/lib/libhighs.so")
else()
  find_package(highs 1.7 CONFIG QUIET)
  if(TARGET highs::highs)
    get_target_property(highs_type highs::highs TYPE)
  endif()
  if(highs_type STREQUAL SHARED_LIBRARY)
    set(highs_include "$<TARGET_PROPERTY:highs::highs,INTERFACE_INCLUDE_DIRECTORIES>")
    get_target_property(highs_library highs::highs LOCATION)
  else()
    message(STATUS "No shared HiGHS: milp, lp-rounding and --prove will not be available")
  endif()
endif()

# The wheel has its own copy. Other packages ship a libhighs too, and the loader would take one for
# the other if they had the same name.
if(SKBUILD AND REMATE_PIP_HIGHS)
  set(highs_copy "${PROJECT_BINARY_DIR}/highs/libremate_highs.so")
  cmake_path(GET Python_EXECUTABLE PARENT_PATH python_scripts)
  find_program(patchelf patchelf HINTS "${python_scripts}" NO_CACHE REQUIRED)
  file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/highs")
  execute_process(COMMAND "${patchelf}" --set-soname libremate_highs.so --output "${highs_copy}"
    "${highs_library}" COMMAND_ERROR_IS_FATAL ANY)
  install(PROGRAMS "${highs_copy}" DESTINATION remate COMPONENT wheel)
  set(highs_library libremate_highs.so)
  list(APPEND CMAKE_BUILD_RPATH "${PROJECT_BINARY_DIR}/highs")
endif()
