"""Builds for the native checks. They stay under build/, so a second run compiles only changes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def require(program, package):
    """Gives its path. The environment's own programs are found even if it is not activated."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return shutil.which(program, path=path) or sys.exit(f"{program} is missing: install {package}.")


def library_path(compiler, name):
    command = [compiler, f"-print-file-name={name}"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def build(source, name, **settings):
    """Gives the folder. CMAKE_BUILD_PARALLEL_LEVEL limits how many compilers run at once."""
    folder, cmake = ROOT / "build" / name, require("cmake", "cmake")
    settings["CMAKE_MAKE_PROGRAM"] = require("ninja", "ninja")
    flags = [f"-D{key}={value}" for key, value in settings.items()]
    subprocess.run([cmake, "-S", source, "-B", folder, "-G", "Ninja", *flags], check=True)
    subprocess.run([cmake, "--build", folder], check=True)
    return folder
