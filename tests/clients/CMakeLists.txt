cmake_minimum_required(VERSION 3.16)
project(clients C CXX)

set(WANTED "" CACHE STRING "The version of opwright to ask for")
find_package(opwright ${WANTED} REQUIRED COMPONENTS cpp)
add_compile_options(-Wall -Wextra -Werror)

add_executable(families families.cpp)
target_link_libraries(families opwright::cpp)

add_executable(runtime_shared runtime.c)
target_link_libraries(runtime_shared opwright::opwright m pthread)

add_executable(runtime_static runtime.c)
target_link_libraries(runtime_static opwright::static)
