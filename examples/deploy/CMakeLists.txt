cmake_minimum_required(VERSION 3.18)
project(deploy CXX)

find_package(anynpu REQUIRED)

add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE anynpu::torch_npu)
