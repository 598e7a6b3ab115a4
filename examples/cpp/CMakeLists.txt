cmake_minimum_required(VERSION 3.25)
project(train_images LANGUAGES CXX)

find_package(remate REQUIRED COMPONENTS libtorch)
find_package(ZLIB REQUIRED)

add_executable(train_images train_images.cpp)
target_link_libraries(train_images PRIVATE remate::libtorch ZLIB::ZLIB)
