# Puts in the wheel the licences of what is compiled into it, each taken from that very copy.

function(ship_licence name file)
  install(FILES "${file}" DESTINATION "${SKBUILD_METADATA_DIR}/licenses/${name}" RENAME LICENSE
    COMPONENT wheel)
endfunction()

function(ship_package_licence name)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "from importlib.metadata import files; \
print(next(each.locate() for each in files('${name}') if each.name.startswith('LICENSE')))"
    OUTPUT_VARIABLE file OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  ship_licence(${name} "${file}")
endfunction()

# These packages have their licence only as a header's first comment.
function(ship_header_licence name header)
  file(READ "${header}" text)
  string(FIND "${text}" "*/" end)
  string(SUBSTRING "${text}" 2 ${end} text)
  string(REGEX REPLACE "(^|\n) ?\\*/?" "\n" text "${text}")
  file(WRITE "${PROJECT_BINARY_DIR}/licences/${name}" "${text}")
  ship_licence(${name} "${PROJECT_BINARY_DIR}/licences/${name}")
endfunction()

ship_package_licence(nanobind)
ship_header_licence(robin-map "${NB_DIR}/ext/robin_map/include/tsl/robin_map.h")
if(REMATE_PIP_JSON)
  ship_package_licence(nlohmann-json)
endif()
if(REMATE_PIP_FMT)
  ship_header_licence(fmt "${REMATE_PIP_FMT}/fmt/format.h")
endif()
if(REMATE_PIP_HIGHS)
  ship_licence(HiGHS "${REMATE_PIP_HIGHS}/share/doc/HIGHS/LICENSE.txt")
endif()
