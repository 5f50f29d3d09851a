"""Compiling the pretend device. It needs no pytest, since ``make check-gpu`` uses it too."""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")
CACHE = Path(__file__).parents[2] / ".pytest_cache" / "pretend_device"
NEEDS = "the pretend device needs Linux and a C++ compiler (g++ or clang++)"


def library():
    """The path of the compiled device, or None on a machine that lacks what it ``NEEDS``."""
    compiler = shutil.which(os.environ.get("CXX", "g++")) or shutil.which("clang++")
    if compiler is None or sys.platform != "linux":
        return None
    torch = Path(importlib.util.find_spec("torch").origin).parent
    version = f"{importlib.metadata.version('torch')} in {torch}"
    path = CACHE / f"{hashlib.sha256(SOURCE.read_bytes() + version.encode()).hexdigest()[:12]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        flags = ["-O0", "-std=c++20", "-shared", "-fPIC", "-w", f"-I{torch}/include"]
        links = [f"-L{torch}/lib", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{torch}/lib"]
        subprocess.run([compiler, *flags, SOURCE, *links, "-o", partial], check=True)
        partial.rename(path)
    return str(path)
