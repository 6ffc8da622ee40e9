"""Builds `moe_ops._C` (the planner and the CUDA kernels) and `moe_ops._cpu` with CMake. Neither needs torch or a GPU.

A build that fails still installs. Triton then serves the GPU, and its warning quotes `moe_ops/_build_error.txt`.

    MOE_OPS_REQUIRE_CUDA=1       fail instead
    MOE_OPS_SKIP_CUDA=1          leave the CUDA kernels out
    MOE_OPS_STRICT_BUILD=1       count a register spill in the Hopper kernels as a failure, as CI does
    MOE_OPS_ARCHITECTURES=90a    these GPUs (separated by semicolons) or `all`, in place of those that are present
    CUDACXX, CUDA_HOME           which nvcc to use; without one of CUDA 12 or later, it comes from pip
"""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NVCC_FROM_PIP = "cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]==13.0.2"
ALL_ARCHITECTURES = [75, 80, 89, 90, 100, 120]
IS_REQUIRED = os.environ.get("MOE_OPS_REQUIRE_CUDA") == "1"


def reason_to_skip() -> str | None:
    if os.environ.get("MOE_OPS_SKIP_CUDA") == "1" and not IS_REQUIRED:
        return "it was installed with MOE_OPS_SKIP_CUDA=1"
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return f"the CUDA kernels are not built on {sys.platform} {platform.machine()}"
    return None


def installed_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    for name in (os.environ.get("CUDACXX"), home and f"{home}/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"):
        if name and (nvcc := shutil.which(name)):
            release = re.search(r"release (\d+)", output_of(nvcc, "--version"))
            if release and int(release[1]) >= 12:
                return nvcc
    return None


def compiler_settings() -> dict[str, str]:
    if nvcc := installed_nvcc():
        return {"CMAKE_CUDA_COMPILER": nvcc}
    for root in (Path(folder, "nvidia/cu13") for folder in sys.path):
        if (root / "bin/nvcc").exists():
            return {
                "CMAKE_CUDA_COMPILER": f"{root}/bin/nvcc",
                "CMAKE_CUDA_FLAGS": f"-L{root}/lib",
                "CUDA_CUDART": f"{root}/lib/libcudart_static.a",  # CMake looks for a libcudart.so, which wheels lack
            }
    raise RuntimeError(f"nvcc was not found: install a CUDA toolkit, or pip install '{NVCC_FROM_PIP}'")


def output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout if shutil.which(command[0]) else ""


def architectures(nvcc: str) -> str:
    """Those that are asked for, or else those of this machine's GPUs, or else all."""
    asked = os.environ.get("MOE_OPS_ARCHITECTURES", "")
    if asked not in ("", "all"):
        return asked
    capabilities = "" if asked else output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    present = {int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", capabilities, re.MULTILINE)}
    numbers = sorted(number for number in present if number >= ALL_ARCHITECTURES[0]) or ALL_ARCHITECTURES
    known = output_of(nvcc, "--list-gpu-code").split()
    names = (
        "90a" if number == 90 else number if f"sm_{number}" in known else f"{number}-virtual" for number in numbers
    )
    return ";".join(map(str, names))


def cuda_settings() -> dict[str, str]:
    compiler = compiler_settings()
    return {
        **compiler,
        "MOE_CUDA": "ON",
        "MOE_ARCHITECTURES": architectures(compiler["CMAKE_CUDA_COMPILER"]),
        "MOE_STRICT": "ON" if os.environ.get("MOE_OPS_STRICT_BUILD") == "1" else "OFF",
    }


def cmake(*arguments: str) -> None:
    done = subprocess.run(["cmake", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(done.stdout, flush=True)
    if done.returncode:
        first_error = re.search(r"^.*(\berror|fatal) *[:#].*|^CMake Error[\s\S]*", done.stdout, re.MULTILINE)
        cause = first_error[0][:400] if first_error else done.stdout[-400:]
        raise RuntimeError(f"its build failed: {' '.join(cause.split())}")


class BuildWithCMake(build_ext):
    def run(self) -> None:
        # The base class would copy an editable install's libraries to the source; here CMake writes them there.
        libraries = [Path(self.get_ext_fullpath(extension.name)).resolve() for extension in self.extensions]
        folder = libraries[0].parent
        record = folder / "_build_error.txt"
        folder.mkdir(parents=True, exist_ok=True)
        for path in (*libraries, record):
            path.unlink(missing_ok=True)

        def attempt(target: str, lost: str, uses_cuda: bool = False) -> str | None:
            """Builds a target, or says why it could not."""
            try:
                self.build_target(target, folder, uses_cuda)
            except (ImportError, OSError, RuntimeError) as error:
                if IS_REQUIRED:
                    raise SystemExit(f"moe_ops requires {lost} here, but {error}") from None
                print(f"warning: installing moe_ops without {lost}: {error}", file=sys.stderr)
                return str(error)
            return None

        if cause := attempt("_C", "its CUDA kernels", uses_cuda=True):
            record.write_text(f"{cause}\n")
            attempt("_C", "its planner")
        attempt("_cpu", "its CPU kernel")

    def build_target(self, target: str, folder: Path, uses_cuda: bool) -> None:
        if uses_cuda and (reason := reason_to_skip()):
            raise RuntimeError(reason)
        import pybind11

        settings = {
            **(cuda_settings() if uses_cuda else {}),
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": folder,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        # Fresh, because a cache would name the tools of an isolated environment that pip has since deleted.
        cmake("--fresh", "-G", "Ninja", "-S", str(Path(__file__).parent), "-B", self.build_temp, *definitions)
        cmake("--build", self.build_temp, "--target", target)


setup(
    ext_modules=[Extension(f"moe_ops.{name}", sources=[], optional=True) for name in ("_C", "_cpu")],
    cmdclass={"build_ext": BuildWithCMake},
    setup_requires=[] if reason_to_skip() or installed_nvcc() else [NVCC_FROM_PIP],
)
