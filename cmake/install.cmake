# What `cmake --install` puts in place for find_package(rankwise).

include(CMakePackageConfigHelpers)

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/rankwise)
install(TARGETS rankwise EXPORT rankwise)
install(TARGETS ${RANKWISE_MODULES} DESTINATION ${CMAKE_INSTALL_LIBDIR})
# `detail` serves only the Python module, which is built in this tree.
install(DIRECTORY include/rankwise TYPE INCLUDE PATTERN detail EXCLUDE)
install(EXPORT rankwise NAMESPACE rankwise:: FILE rankwiseConfig.cmake DESTINATION ${config_dir})
write_basic_package_version_file(rankwiseConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/rankwiseConfigVersion.cmake DESTINATION ${config_dir})
