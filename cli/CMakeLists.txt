file(GLOB cli_sources CONFIGURE_DEPENDS *.cpp)
add_executable(remate_cli ${cli_sources})
set_target_properties(remate_cli PROPERTIES OUTPUT_NAME remate
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
target_link_libraries(remate_cli PRIVATE remate_core remate_internal)

if(SKBUILD)
  install(TARGETS remate_cli DESTINATION "${SKBUILD_SCRIPTS_DIR}")
else()
  install(TARGETS remate_cli)
endif()
