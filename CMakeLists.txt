# Builds the torch-free kernels for their sanitizer checks. The library that users install is
# built by setup.py.
cmake_minimum_required(VERSION 3.20)
project(camels_kernels LANGUAGES CXX)

option(CAMELS_SANITIZE "Build the checks under AddressSanitizer and UBSan" ON)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Threads REQUIRED)
enable_testing()

add_compile_options(-O1 -Wall -Wextra -Werror -Wno-psabi)
include_directories(csrc)

add_library(sanitizers INTERFACE)
if(CAMELS_SANITIZE)
  set(flags -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  target_compile_options(sanitizers INTERFACE ${flags})
  target_link_options(sanitizers INTERFACE ${flags})
  target_compile_definitions(sanitizers INTERFACE _GLIBCXX_ASSERTIONS)
endif()

file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
add_executable(check_cpu ${cpu_sources} tests/kernels/check_cpu.cpp
                         tests/kernels/isa_avx512_tiles.cpp)
target_link_libraries(check_cpu PRIVATE sanitizers Threads::Threads)
add_test(NAME cpu_kernels COMMAND check_cpu)
