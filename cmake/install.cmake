if(SKBUILD)
  install(TARGETS ${shipped} DESTINATION danaus)
endif()
