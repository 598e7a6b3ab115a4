include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(GTest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(remate_tests ${test_sources})
target_link_libraries(remate_tests PRIVATE remate_core remate_internal GTest::gtest_main)
# Tests spend their time in the core, and compile in half the time this way.
target_compile_options(remate_tests PRIVATE -O1)

set_source_files_properties(milp_test.cpp PROPERTIES
  COMPILE_DEFINITIONS REMATE_HAS_HIGHS=$<BOOL:${highs_library}>)

include(GoogleTest)
gtest_discover_tests(remate_tests DISCOVERY_MODE PRE_TEST
  PROPERTIES ENVIRONMENT REMATE_CACHE_DIR=off)
