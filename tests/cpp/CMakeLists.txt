find_package(GTest REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(remate_tests ${test_sources})
target_link_libraries(remate_tests PRIVATE remate_core remate_internal GTest::gtest_main)
set_target_properties(remate_tests PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
# Tests spend their time in the core, and compile in half the time this way.
target_compile_options(remate_tests PRIVATE -O1)

set_source_files_properties(milp_test.cpp PROPERTIES
  COMPILE_DEFINITIONS REMATE_HAS_HIGHS=$<BOOL:${highs_library}>)
set_source_files_properties(released_test.cpp PROPERTIES
  COMPILE_DEFINITIONS REMATE_RELEASED_FILES="${PROJECT_SOURCE_DIR}/tests/released")

include(GoogleTest)
gtest_discover_tests(remate_tests DISCOVERY_MODE PRE_TEST
  PROPERTIES LABELS core ENVIRONMENT REMATE_CACHE_DIR=off)

if(REMATE_BUILD_LIBTORCH)
  file(GLOB libtorch_test_sources CONFIGURE_DEPENDS ../libtorch/*.cpp)
  add_executable(remate_libtorch_tests ${libtorch_test_sources})
  target_link_libraries(remate_libtorch_tests PRIVATE remate::libtorch GTest::gtest_main)
  set(manual "${PROJECT_SOURCE_DIR}/docs/libtorch.md")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${manual}")
  file(READ "${manual}" manual_text)
  string(REGEX MATCH "```cpp([^`]*)" fenced "${manual_text}")
  file(CONFIGURE OUTPUT manual_sample.inc CONTENT "@CMAKE_MATCH_1@" @ONLY)
  target_include_directories(remate_libtorch_tests PRIVATE
    "${CMAKE_CURRENT_BINARY_DIR}" "${PROJECT_SOURCE_DIR}/src")
  target_compile_options(remate_libtorch_tests PRIVATE -O0)
  gtest_discover_tests(remate_libtorch_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES ENVIRONMENT REMATE_CACHE_DIR=off ENVIRONMENT_MODIFICATION OMP_WAIT_POLICY=set:passive)
endif()
