"""The methods of an Fsa that work on its own arcs and attributes, and make no other Fsa."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from k2grad.autograd import scores as scoring
from k2grad.backend.arcs import score_column
from k2grad.backend.checks import checked_arrays
from k2grad.fallback.graphs import fsa_properties
from k2grad.fallback.tensors import ragged_arc
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.fallback.tensors.ragged_arc import RaggedArc
from k2grad.ops.dag.sweep import best_arcs, make_dag
from k2grad.runtime import k2_types

if TYPE_CHECKING:
    from typing_extensions import Self


class FsaBase:
    """The sizes, attributes and path scores of an `Fsa`, which is its only subclass."""

    _arcs: RaggedArc
    _tensor_attr: dict[str, Any]
    _non_tensor_attr: dict[str, Any]
    scores: Tensor
    labels: Tensor

    @property
    def arcs(self) -> RaggedArc:
        """The arcs as a `RaggedArc`, with the present scores written into them."""
        score_column(self._arcs._values.data).copy_(self.scores.detach())
        return self._arcs

    @property
    def shape(self) -> tuple[int | None, ...]:
        """`(num_states, None)` for a single Fsa, and `(num_fsas, None, None)` for an FsaVec."""
        shape = self._arcs._shape
        return (shape.dim0, None) if shape.num_axes == 2 else (shape.dim0, None, None)

    @property
    def num_arcs(self) -> int:
        """The number of arcs, over all graphs."""
        return self._arcs._values.shape[0]

    @property
    def device(self) -> torch.device:
        """The device of the arcs and the tensor attributes."""
        return self._arcs._values.device

    @property
    def properties(self) -> int:
        """The bits of `fsa_properties` that hold for every graph, computed at each access."""
        return fsa_properties._compute(ragged_arc.flatten(self._arcs))

    @property
    def properties_str(self) -> str:
        """The names of the bits in `properties`, joined by `|`."""
        return fsa_properties.to_str(self.properties)

    @property
    def requires_grad(self) -> bool:
        """Whether `scores` requires a gradient. It can be assigned."""
        return bool(self.scores.requires_grad)

    @property
    def grad(self) -> Tensor | None:
        """The gradient of `scores`, (num_arcs,), or None if there is none."""
        return self.scores.grad

    def requires_grad_(self, requires_grad: bool) -> "Self":
        """Set whether `scores` requires a gradient.

        Args:
            requires_grad: The new setting.

        Returns:
            This Fsa.
        """
        self.scores.requires_grad_(requires_grad)
        return self

    def is_cpu(self) -> bool:
        """Return whether the Fsa is on the CPU."""
        return self.device.type == "cpu"

    def is_cuda(self) -> bool:
        """Return whether the Fsa is on a CUDA device."""
        return self.device.type == "cuda"

    def named_tensor_attr(self, include_scores: bool = True) -> Iterator[tuple[str, Any]]:
        """List the attributes that have an entry for each arc. `labels` is not among them.

        Args:
            include_scores: Whether to list `scores` too.

        Returns:
            An iterator of pairs of a name and a tensor or ragged tensor.
        """
        return iter(
            [item for item in self._tensor_attr.items() if include_scores or item[0] != "scores"]
        )

    def named_non_tensor_attr(self) -> Iterator[tuple[str, Any]]:
        """Iterate over the names and values of the other attributes, such as symbol tables."""
        return iter(list(self._non_tensor_attr.items()))

    def get_filler(self, attribute_name: str) -> float:
        """Return the value that an attribute gets on an arc that an algorithm adds.

        Args:
            attribute_name: The name of a tensor attribute.

        Returns:
            The value of `<attribute_name>_filler` if the Fsa has that attribute, and otherwise 0.

        Raises:
            ValueError: If the name is "aux_labels" and its filler is not 0.
        """
        filler: float = getattr(self, f"{attribute_name}_filler", 0)
        if attribute_name == "aux_labels" and filler != 0:
            raise ValueError("the filler of aux_labels must be 0")
        return filler

    def rename_tensor_attribute_(self, src_name: str, dest_name: str) -> "Self":
        """Rename a tensor attribute in place.

        Non-tensor attributes whose names start with `src_name`, such as its symbol table and its
        filler, are renamed with it. Those that started with `dest_name` are deleted.

        Args:
            src_name: The attribute to rename. `labels` and `scores` are copied, and so stay.
            dest_name: The new name. An attribute of that name is replaced.

        Returns:
            This Fsa.

        Raises:
            ValueError: If there is no such tensor attribute, or the two names are the same.
        """
        if src_name == dest_name or (src_name not in self._tensor_attr and src_name != "labels"):
            raise ValueError(
                f"cannot rename {src_name!r} to {dest_name!r}: no such other attribute"
            )
        value = getattr(self, src_name)
        setattr(self, dest_name, value.clone() if src_name == "labels" else value)
        if src_name not in ("labels", "scores"):
            del self._tensor_attr[src_name]
        return self._rename_others(src_name, dest_name)

    def _rename_others(self, src_name: str, dest_name: str) -> "Self":
        plain, moved = self._non_tensor_attr, {}
        for name in list(plain):
            if name.startswith(src_name):
                moved[dest_name + name.removeprefix(src_name)] = plain.pop(name)
            elif name.startswith(dest_name):
                del plain[name]
        plain.update(moved)
        return self

    def convert_attr_to_ragged_(self, name: str, remove_eps: bool = True) -> "Self":
        """Turn an int32 attribute into a ragged one, with a list for each arc, in place.

        Args:
            name: The name of an int32 attribute of shape (num_arcs,).
            remove_eps: Whether a 0 becomes an empty list. Every other value becomes a list of one.

        Returns:
            This Fsa.

        Raises:
            ValueError: If there is no 1-D int32 attribute of that name.
        """
        value = self._tensor_attr.get(name)
        if not isinstance(value, Tensor) or value.dtype != torch.int32 or value.dim() != 1:
            raise ValueError(f"{name!r} is not a 1-D int32 attribute")
        lists = RaggedTensor(value[:, None])
        setattr(self, name, lists.remove_values_eq(0) if remove_eps else lists)
        return self

    def set_scores_stochastic_(self, scores: Tensor) -> None:
        """Assign scores, normalised so that each state's arcs have a total probability of 1.

        Args:
            scores: Unnormalised log-probabilities, float32 (num_arcs,). Gradients reach them.
        """
        self.scores = (
            RaggedTensor(self._arcs.shape(), scores.to(self.device)).normalize(True).values
        )

    def get_tot_scores(self: k2_types.Fsa, use_double_scores: bool, log_semiring: bool) -> Tensor:
        """Compute the total score of each graph's paths, differentiably.

        The graphs must be acyclic, but their states can be in any order.

        Args:
            use_double_scores: Whether to add up and return scores in float64 rather than float32.
            log_semiring: True sums over paths, with log-sum-exp. False takes the best path.

        Returns:
            A tensor (num_fsas,), or (1,) for a single Fsa. A graph with no path gets -inf.

        Raises:
            ValueError: If a graph has a cycle or a self-loop.
        """
        return scoring.get_tot_scores(self, use_double_scores, log_semiring)

    def get_forward_scores(
        self: k2_types.Fsa, use_double_scores: bool, log_semiring: bool
    ) -> Tensor:
        """Compute the score of the paths from the start to each state, differentiably.

        Args:
            use_double_scores: Whether to add up and return scores in float64 rather than float32.
            log_semiring: True sums over paths, with log-sum-exp. False takes the best path.

        Returns:
            A tensor (num_states,) over all graphs, with -inf for a state that no path reaches.

        Raises:
            ValueError: If a graph has a cycle or a self-loop.
        """
        return scoring.get_forward_scores(self, use_double_scores, log_semiring)

    def get_backward_scores(
        self: k2_types.Fsa, use_double_scores: bool, log_semiring: bool
    ) -> Tensor:
        """Compute the score of the paths from each state to the final one, differentiably.

        Args:
            use_double_scores: Whether to add up and return scores in float64 rather than float32.
            log_semiring: True sums over paths, with log-sum-exp. False takes the best path.

        Returns:
            A tensor (num_states,) over all graphs, with -inf for a state with no such path.

        Raises:
            ValueError: If a graph has a cycle or a self-loop.
        """
        return scoring.get_backward_scores(self, use_double_scores, log_semiring)

    def get_arc_post(self: k2_types.Fsa, use_double_scores: bool, log_semiring: bool) -> Tensor:
        """Compute the score of the paths through each arc, less its graph's total, differentiably.

        In the log semiring, this is the log of the arc's posterior probability.

        Args:
            use_double_scores: Whether to add up and return scores in float64 rather than float32.
            log_semiring: True sums over paths, with log-sum-exp. False takes the best path.

        Returns:
            A tensor (num_arcs,), with -inf for an arc that is on no path.

        Raises:
            ValueError: If a graph has a cycle or a self-loop.
        """
        return scoring.get_arc_post(self, use_double_scores, log_semiring)

    def _get_entering_arcs(self, use_double_scores: bool) -> Tensor:
        """int32 (num_states,): each state's best entering arc, or -1. ESPnet calls it."""
        graphs = make_dag(*checked_arrays(ragged_arc.flatten(self._arcs)))
        dtype = torch.float64 if use_double_scores else torch.float32
        return torch.from_numpy(best_arcs(graphs, self.scores, dtype)[1]).to(self.device)

    def arcs_as_tensor(self) -> Tensor:
        """Copy the arcs and their scores into one tensor, which `Fsa` takes back.

        Returns:
            An int32 tensor. For a single Fsa it is (num_arcs, 4), as `RaggedArc.values` is. For an
                FsaVec it is 1-D, and a header with the graphs' sizes comes before the arcs.
        """
        return ragged_arc.to_tensor(self.arcs)

    def as_dict(self) -> dict[str, Any]:
        """Put the graph into a dict for `torch.save`, in k2's format.

        Returns:
            The result of `arcs_as_tensor` under "arcs", which holds the scores without their
                gradient, and every other attribute under its name. `Fsa.from_dict` reads it.
        """
        attributes = dict(self.named_tensor_attr(include_scores=False))
        return {"arcs": self.arcs_as_tensor(), **attributes, **self._non_tensor_attr}
