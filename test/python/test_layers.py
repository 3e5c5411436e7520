"""The build refuses a layer that includes or calls one which it does not declare."""

import subprocess

import pytest

from command_line import PATIENCE, REPO

PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(layers LANGUAGES CXX)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(RANKWISE_TESTS ON)
set(RANKWISE_UNITY OFF)
include("{layers}")
rankwise_layer(low SOURCES low.cpp)
rankwise_layer(middle SOURCES middle.cpp USES rankwise_low)
rankwise_layer(high SOURCES high.cpp USES {uses})
"""


@pytest.mark.parametrize(
    ("uses", "header", "complaint"),
    [
        ("rankwise_middle", "low/low.h", None),
        ("rankwise_middle", "public.h", None),
        ("", "low/low.h", "low/low.h: No such file"),
        ("", "public.h", "undefined reference to `low()'"),
    ],
)
def test_a_layer_sees_only_the_headers_and_symbols_below_it(uses, header, complaint, tmp_path):
    files = {
        "CMakeLists.txt": PROJECT.format(layers=REPO / "cmake" / "layers.cmake", uses=uses),
        "include/public.h": "int low();",
        "csrc/low/low.h": "int low();",
        "csrc/low/low.cpp": "int low() { return 1; }",
        "csrc/middle/middle.cpp": "",
        "csrc/high/high.cpp": f'#include "{header}"\nint high() {{ return low(); }}',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    options = {"cwd": tmp_path, "capture_output": True, "text": True, "timeout": PATIENCE}
    subprocess.run(["cmake", "-B", "build", "-GNinja"], check=True, **options)
    build = subprocess.run(["cmake", "--build", "build"], **options)
    if complaint:
        assert build.returncode != 0 and complaint in build.stdout
    else:
        assert build.returncode == 0, build.stdout
