# The conformance suite of the device layer, which needs nothing but a driver when it runs.
file(GLOB conformance_sources CONFIGURE_DEPENDS tests/gpu/conformance/*.c)
add_executable(gpu_conformance EXCLUDE_FROM_ALL ${conformance_sources})
target_link_libraries(gpu_conformance PRIVATE danaus_static)

# The target `standins` compiles against the headers that scripts/vendor fetches. It checks our
# declarations, and makes a folder of stand-ins for each version of each vendor's libraries.
set(vendor ${PROJECT_SOURCE_DIR}/build/vendor)
add_custom_target(standins)

# Usage: against(TARGET VERSION...), where the first version's headers come first.
function(against target)
  list(TRANSFORM ARGN REPLACE ".+" "${vendor}/\\0/include" OUTPUT_VARIABLE folders)
  target_include_directories(${target} SYSTEM PRIVATE ${folders})
  target_include_directories(${target} PRIVATE include src)
  if(ARGV1 MATCHES "hip-(.+)")
    target_compile_definitions(${target} PRIVATE __HIP_PLATFORM_AMD__ LEAST_MAJOR=${CMAKE_MATCH_1})
  endif()
  add_dependencies(standins ${target})
endfunction()

function(add_standin target source folder name soversion)
  add_library(${target} SHARED EXCLUDE_FROM_ALL tests/gpu/standins/${source}.c)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} SOVERSION ${soversion}
                        LIBRARY_OUTPUT_DIRECTORY standins/${folder})
  if(NOT source STREQUAL machine)
    target_link_libraries(${target} PRIVATE standin_machine)
    against(${target} ${ARGN})
  endif()
endfunction()

add_standin(standin_machine machine shared standin 1)
add_standin(standin_cuda-12 driver cuda-12 cuda 1 cuda-12)
add_standin(standin_cuda-13 driver cuda-13 cuda 1 cuda-13)
add_standin(standin_nccl collectives cuda-13 nccl 2 cuda-13 nccl)
foreach(major 5 7)
  set(version hip-${major})
  add_standin(standin_${version} driver ${version} amdhip64 ${major} ${version})
  add_standin(standin_hsa-${major} hsa ${version} hsa-runtime64 1 ${version})
  add_standin(standin_rccl-${major} collectives ${version} rccl 1 hip-7)
  target_link_libraries(standin_${version} PRIVATE -Wl,--no-as-needed standin_hsa-${major})
endforeach()
target_compile_definitions(standin_rccl-5 PRIVATE WITHOUT_SHRINK)

foreach(version cuda-12 cuda-13 hip-5 hip-7)
  add_library(headers_${version} OBJECT EXCLUDE_FROM_ALL tests/gpu/headers/driver.c)
  against(headers_${version} ${version})
endforeach()
add_library(headers_nccl OBJECT EXCLUDE_FROM_ALL tests/gpu/headers/collectives.c)
against(headers_nccl cuda-13 nccl)
add_library(headers_rccl OBJECT EXCLUDE_FROM_ALL tests/gpu/headers/collectives.c)
against(headers_rccl hip-7)

if(TARGET verbs_stand_in)
  add_executable(gpu_verbs EXCLUDE_FROM_ALL tests/gpu/verbs.c)
  target_link_libraries(gpu_verbs PRIVATE support_rma verbs_stand_in standin_machine)
  add_dependencies(standins gpu_verbs)
endif()
