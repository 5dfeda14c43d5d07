"""CTC, LF-MMI and transducer losses, as modules and in `functional`."""

from k2grad.nn import functional
from k2grad.nn.modules import CTCLoss, LFMMILoss, RNNTLoss, TDTLoss

__all__ = ["CTCLoss", "LFMMILoss", "RNNTLoss", "TDTLoss", "functional"]
