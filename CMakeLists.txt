cmake_minimum_required(VERSION 3.26)
project(danaus VERSION 0.1.0 LANGUAGES C)

option(DANAUS_PYTHON "Build the CPython extensions" ON)
option(DANAUS_TESTS "Build the C tests, examples and benchmarks" OFF)
option(DANAUS_IN_PLACE "Put the library, the agent and the extensions in python/danaus" OFF)
set(DANAUS_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 17)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")
add_compile_definitions(_GNU_SOURCE DANAUS_VERSION="${PROJECT_VERSION}")
# Fused multiply-adds would make the kernels' bits depend on the processor.
add_compile_options(-Wall -Wextra -Wshadow -Wstrict-prototypes -ffp-contract=off
                    -fno-semantic-interposition)
add_link_options(-Wl,--as-needed)
if(DANAUS_TESTS)
  add_compile_options(-Werror -g)
endif()
if(DANAUS_SANITIZE)
  add_compile_options(-O1 -fsanitize=${DANAUS_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${DANAUS_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(OpenSSL 3 REQUIRED)

file(GLOB library_sources CONFIGURE_DEPENDS src/*/*.c)
add_library(danaus_objects OBJECT ${library_sources})
target_include_directories(danaus_objects PUBLIC include src)
target_link_libraries(danaus_objects PUBLIC Threads::Threads OpenSSL::SSL m ${CMAKE_DL_LIBS})

add_library(danaus SHARED $<TARGET_OBJECTS:danaus_objects>)
target_include_directories(danaus PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(danaus PRIVATE Threads::Threads OpenSSL::SSL m ${CMAKE_DL_LIBS})
target_link_options(danaus PRIVATE -Wl,-Bsymbolic-functions -Wl,--no-undefined)
set(shipped danaus)

# The agent and the tests take only the objects that they use.
add_library(danaus_static STATIC)
target_link_libraries(danaus_static PUBLIC danaus_objects)

file(GLOB agent_sources CONFIGURE_DEPENDS src/host/agent/*.c)
add_executable(danaus-agent ${agent_sources})
target_link_libraries(danaus-agent PRIVATE danaus_static)
list(APPEND shipped danaus-agent)

if(DANAUS_PYTHON)
  include(cmake/extensions.cmake)
endif()
if(DANAUS_IN_PLACE)
  set_target_properties(${shipped} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/danaus
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/danaus)
endif()
if(DANAUS_TESTS)
  enable_testing()
  include(cmake/tests.cmake)
endif()
if(DANAUS_TESTS OR DANAUS_IN_PLACE)
  include(cmake/gpu.cmake)
endif()
if(DANAUS_TESTS OR DANAUS_SANITIZE MATCHES fuzzer)
  include(cmake/fuzz.cmake)
endif()
include(cmake/install.cmake)
