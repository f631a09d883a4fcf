cmake_minimum_required(VERSION 3.18...4.5)
project(offload LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
include(csrc/core.cmake)

file(GLOB bindings CONFIGURE_DEPENDS csrc/module*.cpp)
nanobind_add_module(_native NOMINSIZE ${bindings})
add_core(_native)
if(OFFLOAD_SANITIZE STREQUAL "thread")
  target_sources(_native PRIVATE tests/native/visible_threads.cpp)
endif()

install(TARGETS _native LIBRARY DESTINATION offload)
