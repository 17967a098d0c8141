"""Ships csrc/ and monitoring/ inside the package, and can compile the first ahead of time.

By default nothing is compiled here, because an isolated build would not see the user's torch. To compile:

    COMMTRACE_PREBUILD=1 pip install --no-build-isolation .
    python setup.py build_ext --inplace
"""

import os
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

HERE = Path(__file__).resolve().parent


class BuildNativeTracer(build_ext):
    def run(self) -> None:
        sys.path.insert(0, str(HERE))
        from commtrace.capture.native.build import compile_library, library_name
        from commtrace.errors import CommtraceError

        package = (HERE if self.inplace else Path(self.build_lib)) / "commtrace"
        package.mkdir(parents=True, exist_ok=True)
        try:
            compile_library(package / library_name())
        except CommtraceError as error:
            sys.exit(f"commtrace: {error} (building ahead of time needs pip's --no-build-isolation)")


prebuild = os.environ.get("COMMTRACE_PREBUILD") == "1" or "build_ext" in sys.argv
native_folders = [f"commtrace.csrc.{path.name}" for path in (HERE / "csrc").iterdir() if path.is_dir()]
setup(
    packages=[
        *find_packages(include=["commtrace*"]),
        "commtrace.monitoring",
        "commtrace.csrc",
        *native_folders,
    ],
    package_dir={"commtrace": "commtrace", "commtrace.csrc": "csrc", "commtrace.monitoring": "monitoring"},
    package_data={
        "": ["*.h", "*.c", "*.cpp", "templates/*", "presets/*", "py.typed", "*.pyi"],
        "commtrace.monitoring": ["alerts.yml", "dashboard.json"],
    },
    include_package_data=False,
    ext_modules=[Extension("commtrace._native", [])] if prebuild else [],
    cmdclass={"build_ext": BuildNativeTracer},
)
