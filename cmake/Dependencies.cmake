# Finds nlohmann/json, fmt and zlib: in the Python environment that pip builds with, where they
# arrive as build requirements, and otherwise on the system.

if(Python_EXECUTABLE)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import sys; print(';'.join(p for p in sys.path if p))"
    OUTPUT_VARIABLE python_paths OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()

find_path(REMATE_PIP_JSON nlohmann/json.hpp PATHS ${python_paths}
  PATH_SUFFIXES nlohmann_json/include NO_DEFAULT_PATH NO_CACHE)
add_library(remate_json INTERFACE)
if(REMATE_PIP_JSON)
  target_include_directories(remate_json SYSTEM INTERFACE "${REMATE_PIP_JSON}")
else()
  find_package(nlohmann_json 3.11 REQUIRED)
  target_link_libraries(remate_json INTERFACE nlohmann_json::nlohmann_json)
endif()

find_path(REMATE_PIP_FMT fmt/format.h PATHS ${python_paths}
  PATH_SUFFIXES cmeel.prefix/include NO_DEFAULT_PATH NO_CACHE)
add_library(remate_fmt INTERFACE)
if(REMATE_PIP_FMT)
  target_include_directories(remate_fmt SYSTEM INTERFACE "${REMATE_PIP_FMT}")
else()
  find_package(fmt 9 REQUIRED)
  target_include_directories(remate_fmt SYSTEM INTERFACE
    $<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>)
endif()

# PyPI's zlib serves only to build. What is installed loads the system's, as Python itself does.
find_path(REMATE_PIP_ZLIB include/zlib.h PATHS ${python_paths}
  PATH_SUFFIXES cmeel.prefix NO_DEFAULT_PATH NO_CACHE)
if(REMATE_PIP_ZLIB)
  find_library(zlib_library z PATHS "${REMATE_PIP_ZLIB}" PATH_SUFFIXES lib lib64
    NO_DEFAULT_PATH NO_CACHE REQUIRED)
  add_library(ZLIB::ZLIB UNKNOWN IMPORTED)
  set_target_properties(ZLIB::ZLIB PROPERTIES IMPORTED_LOCATION "${zlib_library}"
    INTERFACE_INCLUDE_DIRECTORIES "${REMATE_PIP_ZLIB}/include")
else()
  find_package(ZLIB REQUIRED)
endif()

find_package(Threads REQUIRED)
