"""k2.version: the k2 release whose API the fallback follows."""

import platform

import torch

__version__ = "1.24.4"
__build_type__ = build_type = "Release"
__git_sha1__ = git_sha1 = "k2grad.fallback"
__git_date__ = git_date = cuda_version = cudnn_version = torch_cuda_version = ""
python_version, torch_version = platform.python_version(), str(torch.__version__)
with_cuda = False
