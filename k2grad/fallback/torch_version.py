"""k2.torch_version: the torch that k2 was built for. The fallback fits whichever is running."""

import torch

k2_torch_version = str(torch.__version__)
k2_torch_cuda_version = torch.version.cuda or ""
