# Compiles the report's HTML, CSS and script into remate_core.

foreach(kind html css js)
  file(READ src/report/page.${kind} page_${kind})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS src/report/page.${kind})
endforeach()
configure_file(src/report/page_files.hpp.in generated/report/page_files.hpp @ONLY)
set_source_files_properties(src/report/page.cpp PROPERTIES
  INCLUDE_DIRECTORIES "${PROJECT_BINARY_DIR}/generated")
