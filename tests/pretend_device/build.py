"""Compiling the pretend device. The library is kept in pytest's cache."""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).with_name("device.cpp")


def library_or_skip(config):
    compiler = shutil.which(os.environ.get("CXX", "g++")) or shutil.which("clang++")
    if compiler is None or sys.platform != "linux":
        pytest.skip("the pretend device needs Linux and a C++ compiler (g++ or clang++)")
    version = hashlib.sha256(SOURCE.read_bytes() + importlib.metadata.version("torch").encode()).hexdigest()[:12]
    library = config.cache.mkdir("pretend_device") / f"{version}.so"
    if not library.exists():
        torch = Path(importlib.util.find_spec("torch").origin).parent
        partial = library.with_suffix(".partial")
        flags = ["-O0", "-std=c++20", "-shared", "-fPIC", "-w", f"-I{torch}/include"]
        links = [f"-L{torch}/lib", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{torch}/lib"]
        subprocess.run([compiler, *flags, SOURCE, *links, "-o", partial], check=True)
        partial.rename(library)
    return str(library)
