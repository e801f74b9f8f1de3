"""Which compiler the kernels' build finds."""

import os
import shutil
import subprocess

import pytest

from tests.support.paths import REPOSITORY


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("c++")), reason="needs build tools")
@pytest.mark.parametrize(
    ("named", "builds"), [("absent-g++", True), ("absent-g++ -pthread", True), ("absent", False)]
)
def test_another_compiler_stands_in_for_pythons_own(tmp_path, named, builds):
    command = ["cmake", "-S", REPOSITORY / "kernels", "-B", tmp_path, "-G", "Ninja"]
    subprocess.run(command, env=os.environ | {"CXX": named}, check=True, capture_output=True)
    assert (tmp_path / "not-built.txt").exists() != builds
