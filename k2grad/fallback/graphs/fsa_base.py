"""The methods of an Fsa that work on its own arcs and attributes, and make no other Fsa."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from k2grad.autograd import scores as scoring
from k2grad.backend.arcs import score_column
from k2grad.fallback.graphs import fsa_properties
from k2grad.fallback.tensors import ragged_arc
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.fallback.tensors.ragged_arc import RaggedArc

if TYPE_CHECKING:
    from typing_extensions import Self


class FsaBase:
    """The sizes, attributes and path scores of an `Fsa`, which is its only subclass."""

    _arcs: RaggedArc
    _tensor_attr: dict[str, Any]
    _non_tensor_attr: dict[str, Any]
    scores: Any

    @property
    def arcs(self) -> RaggedArc:
        """The arcs, with the present scores written into them."""
        score_column(self._arcs.values().data).copy_(self.scores.detach())
        return self._arcs

    @property
    def shape(self) -> tuple[int | None, ...]:
        """(states, None), or for an FsaVec (graphs, None, None)."""
        return (self._arcs.dim0(), *[None] * (self._arcs.num_axes() - 1))

    @property
    def num_arcs(self) -> int:
        return self._arcs.num_elements()

    @property
    def device(self) -> torch.device:
        return self._arcs.values().device

    @property
    def properties(self) -> int:
        return fsa_properties._compute(ragged_arc.flatten(self._arcs))

    @property
    def properties_str(self) -> str:
        return fsa_properties.to_str(self.properties)

    @property
    def requires_grad(self) -> bool:
        return bool(self.scores.requires_grad)

    @property
    def grad(self) -> Any:
        return self.scores.grad

    def requires_grad_(self, requires_grad: bool) -> "Self":
        self.scores.requires_grad_(requires_grad)
        return self

    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def named_tensor_attr(self, include_scores: bool = True) -> Iterator[tuple[str, Any]]:
        return iter(
            [item for item in self._tensor_attr.items() if include_scores or item[0] != "scores"]
        )

    def named_non_tensor_attr(self) -> Iterator[tuple[str, Any]]:
        return iter(list(self._non_tensor_attr.items()))

    def get_filler(self, attribute_name: str) -> float:
        """An attribute's value on arcs that have no source."""
        filler: float = getattr(self, f"{attribute_name}_filler", 0)
        if attribute_name == "aux_labels" and filler != 0:
            raise ValueError("the filler of aux_labels must be 0")
        return filler

    def rename_tensor_attribute_(self, src_name: str, dest_name: str) -> "Self":
        """Move an attribute, and the plain ones named after it. Labels and scores are copied."""
        if src_name == dest_name or (src_name not in self._tensor_attr and src_name != "labels"):
            raise ValueError(
                f"cannot rename {src_name!r} to {dest_name!r}: no such other attribute"
            )
        value = getattr(self, src_name)
        setattr(self, dest_name, value.clone() if src_name == "labels" else value)
        if src_name not in ("labels", "scores"):
            del self._tensor_attr[src_name]
        plain, moved = self._non_tensor_attr, {}
        for name in [name for name in plain if name != "labels_version"]:
            if name.startswith(src_name):
                moved[dest_name + name.removeprefix(src_name)] = plain.pop(name)
            elif name.startswith(dest_name):
                del plain[name]
        plain.update(moved)
        return self

    def convert_attr_to_ragged_(self, name: str, remove_eps: bool = True) -> "Self":
        """Turn an int32 attribute into lists of one value, or of none where it is 0."""
        value = self._tensor_attr.get(name)
        if not isinstance(value, Tensor) or value.dtype != torch.int32 or value.dim() != 1:
            raise ValueError(f"{name!r} is not a 1-D int32 attribute")
        lists = RaggedTensor(value[:, None])
        setattr(self, name, lists.remove_values_eq(0) if remove_eps else lists)
        return self

    def set_scores_stochastic_(self, scores: Tensor) -> None:
        """Assign `scores`, normalised so that each state's arcs have a total probability of 1."""
        self.scores = (
            RaggedTensor(self._arcs.shape(), scores.to(self.device)).normalize(True).values
        )

    def get_tot_scores(self, use_double_scores: bool, log_semiring: bool) -> Tensor:
        return scoring.get_tot_scores(self, use_double_scores, log_semiring)

    def get_forward_scores(self, use_double_scores: bool, log_semiring: bool) -> Tensor:
        return scoring.get_forward_scores(self, use_double_scores, log_semiring)

    def get_backward_scores(self, use_double_scores: bool, log_semiring: bool) -> Tensor:
        return scoring.get_backward_scores(self, use_double_scores, log_semiring)

    def get_arc_post(self, use_double_scores: bool, log_semiring: bool) -> Tensor:
        return scoring.get_arc_post(self, use_double_scores, log_semiring)

    def arcs_as_tensor(self) -> Tensor:
        return ragged_arc.to_tensor(self.arcs)

    def as_dict(self) -> dict[str, Any]:
        attributes = dict(self.named_tensor_attr(include_scores=False))
        return {"arcs": self.arcs_as_tensor(), **attributes, **self._non_tensor_attr}
