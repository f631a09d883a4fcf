cmake_minimum_required(VERSION 3.18...4.5)
project(offload_driver LANGUAGES CXX)

include(../../csrc/core.cmake)

add_executable(driver driver.cpp)
add_core(driver)
target_include_directories(driver PRIVATE ../../csrc)
target_compile_options(driver PRIVATE -fno-strict-aliasing) # as nanobind builds the module
