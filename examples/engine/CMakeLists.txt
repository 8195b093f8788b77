# In this folder, with MODEL a checkpoint's folder or its Hugging Face name:
#
#   cutgen pack MODEL -o weights
#   cutgen export weights --name model -o model
#   cmake -B build -DCMAKE_PREFIX_PATH="$PWD/model" && cmake --build build
#   build/engine weights/rank-0.safetensors 32 504 3575 282 4649 314
cmake_minimum_required(VERSION 3.16)
project(engine CXX)

set(CMAKE_CXX_STANDARD 14)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)

find_package(model REQUIRED)
add_executable(engine main.cpp)
target_link_libraries(engine PRIVATE model::model ${CMAKE_DL_LIBS})
