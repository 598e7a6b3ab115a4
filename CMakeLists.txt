cmake_minimum_required(VERSION 3.25)
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" remate_version "${version_line}")
project(remate VERSION ${remate_version} LANGUAGES CXX)

option(REMATE_BUILD_TESTS "Build the C++ tests" OFF)
option(REMATE_BUILD_PYTHON "Build the Python extension" OFF)
option(REMATE_WITH_HIGHS "Use HiGHS, if it is found, for the integer programs" ON)
option(REMATE_WARNINGS_AS_ERRORS "Fail on compiler warnings" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/Dependencies.cmake)
include(cmake/Highs.cmake)

# What the project's own targets compile with: private headers, libraries and warnings.
add_library(remate_internal INTERFACE)
target_include_directories(remate_internal INTERFACE src)
target_link_libraries(remate_internal INTERFACE remate_json remate_fmt Threads::Threads)
target_compile_options(remate_internal INTERFACE -Wall -Wextra -Wshadow
  -Wno-missing-field-initializers $<$<BOOL:${REMATE_WARNINGS_AS_ERRORS}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  target_compile_options(remate_internal INTERFACE -Wno-restrict)  # false alarms in std::string
endif()

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.cpp)
add_library(remate_core STATIC ${core_sources})
add_library(remate::remate ALIAS remate_core)
target_include_directories(remate_core PUBLIC include)
target_compile_features(remate_core PUBLIC cxx_std_20)
target_link_libraries(remate_core PRIVATE remate_internal ZLIB::ZLIB)
set_source_files_properties(src/version.cpp PROPERTIES
  COMPILE_DEFINITIONS REMATE_VERSION="${PROJECT_VERSION}")
include(cmake/Page.cmake)
if(highs_library)
  set_source_files_properties(src/milp/highs.cpp PROPERTIES
    COMPILE_DEFINITIONS REMATE_HIGHS_LIBRARY="${highs_library}")
  target_include_directories(remate_core SYSTEM PRIVATE "${highs_include}")
  target_link_libraries(remate_core PRIVATE ${CMAKE_DL_LIBS})
endif()

add_subdirectory(cli)
if(REMATE_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(REMATE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
