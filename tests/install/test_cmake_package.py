"""An outside project finds the installed package. examples/cpp does the same with libtorch."""

import subprocess

from samples import ROOT

PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(outside LANGUAGES CXX)
find_package(remate 0.1 REQUIRED)
add_executable(outside main.cpp)
target_link_libraries(outside PRIVATE remate::remate)
"""
SOURCE = """
#include <iostream>
#include <remate/plan.hpp>

int main(int, char** words) {
  const remate::Graph graph = remate::load_graph(words[1]);
  std::cout << remate::plan(graph, remate::parse_budget("10kB")).overhead;
}
"""


def test_a_moved_installation_serves_a_project_that_names_no_dependency(tmp_path):
    def cmake(*words):
        subprocess.run(["cmake", *words], cwd=tmp_path, check=True)

    cmake("--install", ROOT / "build/python", "--component", "development", "--prefix", "first")
    prefix = (tmp_path / "first").rename(tmp_path / "my prefix")
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "main.cpp").write_text(SOURCE)
    cmake("-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    cmake("--build", "build")
    command = [tmp_path / "build/outside", ROOT / "tests/released/graph-v1.json"]
    assert float(subprocess.check_output(command)) == 0.25
