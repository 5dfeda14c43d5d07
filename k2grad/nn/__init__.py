"""CTC and LF-MMI losses, as modules and in `functional`."""

from k2grad.nn import functional
from k2grad.nn.modules import CTCLoss, LFMMILoss

__all__ = ["CTCLoss", "LFMMILoss", "functional"]
