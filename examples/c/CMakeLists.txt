# Builds the example against an installed Danaus.
cmake_minimum_required(VERSION 3.26)
project(counters LANGUAGES C)

find_package(danaus 0.1 REQUIRED)
add_executable(counters counters.c)
target_link_libraries(counters PRIVATE danaus::danaus)
