"""What the example scripts share. It is not part of the k2grad package: copy what you need."""
