"""k2.autograd_utils: functions that declare where an Fsa's scores came from, for gradients."""

from k2grad.autograd.phantom import (
    phantom_index_and_sum_scores,
    phantom_index_select_scores,
    phantom_set_scores_to,
)

__all__ = ["phantom_index_and_sum_scores", "phantom_index_select_scores", "phantom_set_scores_to"]
