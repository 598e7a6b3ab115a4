set(REMATE_FUZZ_RUNS 100000 CACHE STRING "How many inputs each fuzzer tries")

add_custom_target(fuzzers)
foreach(reader graph plan trace budget)
  if(NOT CMAKE_CXX_FLAGS MATCHES fuzzer-no-link)
    add_library(fuzz_${reader} OBJECT EXCLUDE_FROM_ALL ${reader}.cpp)  # for the linter
  else()
    add_executable(fuzz_${reader} ${reader}.cpp)
    target_link_options(fuzz_${reader} PRIVATE -fsanitize=fuzzer)
    add_dependencies(fuzzers fuzz_${reader})
    set(seeds "${CMAKE_CURRENT_SOURCE_DIR}/seeds/${reader}")
    if(NOT EXISTS "${seeds}")
      set(seeds "${PROJECT_SOURCE_DIR}/tests/released")
    endif()
    file(MAKE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/${reader}")  # it keeps its finds there
    add_test(NAME Fuzz.${reader} COMMAND fuzz_${reader} -seed=1 -runs=${REMATE_FUZZ_RUNS}
      -max_len=4096 -timeout=60 ${reader} "${seeds}")
  endif()
  target_link_libraries(fuzz_${reader} PRIVATE remate_core remate_internal)
  target_compile_definitions(fuzz_${reader} PRIVATE
    REMATE_RELEASED_FILES="${PROJECT_SOURCE_DIR}/tests/released")
endforeach()
