# What `cmake --install` puts in place for find_package(rankwise) and pkg-config. The Python package
# has all of it too, except the symbolic link librankwise.so, which a wheel cannot hold.

include(CMakePackageConfigHelpers)

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/rankwise)
install(TARGETS rankwise EXPORT rankwise LIBRARY NAMELINK_COMPONENT link)
install(TARGETS ${RANKWISE_MODULES} DESTINATION ${CMAKE_INSTALL_LIBDIR})
# `detail` serves only the Python module, which is built in this tree.
install(DIRECTORY include/rankwise TYPE INCLUDE PATTERN detail EXCLUDE)
install(EXPORT rankwise NAMESPACE rankwise:: FILE rankwiseConfig.cmake DESTINATION ${config_dir})
write_basic_package_version_file(rankwiseConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/rankwiseConfigVersion.cmake DESTINATION ${config_dir})

file(RELATIVE_PATH headers_from_libraries
     ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
get_target_property(soversion rankwise SOVERSION)
configure_file(cmake/rankwise.pc.in rankwise.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/rankwise.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
