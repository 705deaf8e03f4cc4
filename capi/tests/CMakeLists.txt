cmake_minimum_required(VERSION 3.18)
project(calls LANGUAGES C)

find_package(nvm-gpu 0.2 REQUIRED)
foreach(kind nvm static)
    add_executable(calls-${kind} calls.c)
    target_link_libraries(calls-${kind} PRIVATE nvm::${kind} pthread)
endforeach()
