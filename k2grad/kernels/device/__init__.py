"""What the Triton kernels and the plain torch ones share: layouts, blocks and results."""
