# The C library with its headers, its CMake package and its pkg-config file, all relocatable.
# A wheel holds them too, inside the Python package.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

if(SKBUILD)
  set(lib_dir danaus)
  set(agent_dir danaus)
  set(package_dir danaus/cmake)
  set(include_dir danaus/include)
else()
  set(lib_dir ${CMAKE_INSTALL_LIBDIR})
  set(agent_dir libexec)
  set(package_dir ${lib_dir}/cmake/danaus)
  set(include_dir ${CMAKE_INSTALL_INCLUDEDIR})
endif()

install(TARGETS danaus EXPORT danaus DESTINATION ${lib_dir} INCLUDES DESTINATION ${include_dir})
install(TARGETS danaus-agent DESTINATION ${agent_dir})
install(DIRECTORY include/danaus DESTINATION ${include_dir})

install(EXPORT danaus NAMESPACE danaus:: FILE danaus-config.cmake
        DESTINATION ${package_dir})
write_basic_package_version_file(danaus-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/danaus-config-version.cmake DESTINATION ${package_dir})

cmake_path(ABSOLUTE_PATH lib_dir BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} OUTPUT_VARIABLE full_lib)
cmake_path(ABSOLUTE_PATH include_dir BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX}
           OUTPUT_VARIABLE include_from_lib)
cmake_path(RELATIVE_PATH include_from_lib BASE_DIRECTORY ${full_lib})
configure_file(cmake/danaus.pc.in danaus.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/danaus.pc DESTINATION ${lib_dir}/pkgconfig)

if(SKBUILD)
  list(REMOVE_ITEM shipped danaus danaus-agent)
  install(TARGETS ${shipped} DESTINATION danaus)
endif()
