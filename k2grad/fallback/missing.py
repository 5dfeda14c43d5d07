"""The error for a part of k2 that the fallback does not have."""

from typing import TYPE_CHECKING, NoReturn

OUT_OF_SCOPE = frozenset(
    """
    DecodeStateInfo OnlineDenseIntersecter RnntDecodingConfig RnntDecodingStream
    RnntDecodingStreams do_rnnt_pruning get_best_matching_stats get_rnnt_logprobs
    get_rnnt_logprobs_joint get_rnnt_logprobs_pruned get_rnnt_logprobs_smoothed
    get_rnnt_prune_ranges get_rnnt_prune_ranges_deprecated joint_mutual_information_recursion
    mutual_information_recursion rnnt_loss rnnt_loss_pruned rnnt_loss_simple rnnt_loss_smoothed
    swoosh_l swoosh_l_forward swoosh_l_forward_and_deriv swoosh_r swoosh_r_forward
    swoosh_r_forward_and_deriv
    """.split()
)


def refuse(owner: str, name: str) -> NoReturn:
    raise AttributeError(
        f"k2grad's fallback has no {owner}.{name}; if k2 has that name, install k2 to use it"
    )


class PartOfK2:
    """Makes an unknown attribute say that it may be one of k2's."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            refuse(type(self).__name__, name)


def out_of_scope(name: str) -> type:
    """A stand-in that can be imported and named in annotations, but not called."""

    def refuse_call(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(
            f"k2.{name} is out of the scope of k2grad's fallback; it needs real k2"
        )

    return type(name, (), {"__new__": refuse_call})
