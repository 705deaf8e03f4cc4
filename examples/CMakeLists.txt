# Builds read.cu against an installed nvm-gpu:
#     cmake -S examples -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.18)
# nvcc's own default may be older than sm_70.
set(CMAKE_CUDA_ARCHITECTURES 75 CACHE STRING "The GPUs to compile for")
project(read LANGUAGES CUDA)

find_package(nvm-gpu 0.2 REQUIRED)
add_executable(read read.cu)
target_compile_features(read PRIVATE cuda_std_17)
target_link_libraries(read PRIVATE nvm::nvm)
