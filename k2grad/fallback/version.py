"""k2.version: the k2 release whose API the fallback follows.

The names that describe how k2 was built are here so that code that logs them runs. `git_sha1` is
"k2grad.fallback", and the date, the tools' versions and their flags are empty. `os_type`,
`python_version` and `torch_version` are those of the running process.
"""

import platform

import torch

__version__ = "1.24.4"
"""The k2 release whose API the fallback follows. It is not k2grad's own version."""
__build_type__ = build_type = "Release"
__git_sha1__ = git_sha1 = "k2grad.fallback"
__git_date__ = git_date = cuda_version = cudnn_version = torch_cuda_version = ""
cmake_version = gcc_version = cmake_cuda_flags = cmake_cxx_flags = ""
os_type, disable_debug, enable_nvtx = platform.system(), True, False
python_version, torch_version = platform.python_version(), str(torch.__version__)
with_cuda = False
"""Always False. The fallback takes CUDA tensors, but its graph algorithms run on the CPU."""


def main() -> None:
    """Print the version, as `python -m k2.version` does. `k2grad doctor` says more."""
    print(f"k2 version: {__version__} (k2grad's fallback)\nPyTorch version: {torch_version}")
