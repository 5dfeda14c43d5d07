"""k2.Fsa. It keeps no results, so none goes stale."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from k2grad.autograd.attributes import copyable_state, join
from k2grad.backend.arcs import MAX_INT32, score_column, stateless_graphs
from k2grad.backend.checks import check_arcs, checked_arrays
from k2grad.fallback.graphs import drawing, read_text, write_text
from k2grad.fallback.graphs.fsa_base import FsaBase
from k2grad.fallback.tensors import ragged_arc
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.fallback.tensors.ragged_arc import RaggedArc
from k2grad.runtime.checks import as_int, check_same_device

_RESERVED = ("_arcs", "_tensor_attr", "_non_tensor_attr")


def _aux_label_names(
    acceptor: bool | None, count: int | None, names: Sequence[str] | None
) -> list[str]:
    if sum(given is not None for given in (acceptor, count, names)) > 1:
        raise ValueError("give only one of acceptor, num_aux_labels and aux_label_names")
    if names is not None:
        return list(names)
    count = int(acceptor is not None and not acceptor) if count is None else count
    if count < 0:
        raise ValueError(f"num_aux_labels cannot be negative, but is {count}")
    return [f"aux_labels{i + 1}" if i else "aux_labels" for i in range(count)]


class Fsa(FsaBase):
    """One graph, or a vector of them, with attributes.

    Assigning a tensor or a ragged tensor makes an attribute with an entry an arc, which follows
    the arcs through algorithms. Any other value is passed along as it is.
    """

    def __init__(
        self,
        arcs: Tensor | RaggedArc,
        aux_labels: Tensor | RaggedTensor | None = None,
        properties: int | None = None,
    ) -> None:
        own = arcs.clone() if isinstance(arcs, RaggedArc) else ragged_arc.from_tensor(arcs)
        check_arcs(ragged_arc.flatten(own), MAX_INT32)
        self._adopt(own)
        if aux_labels is not None:
            self.aux_labels = aux_labels.int() if isinstance(aux_labels, Tensor) else aux_labels

    def _adopt(self, arcs: RaggedArc) -> "Fsa":
        scores = score_column(arcs.values()).clone(memory_format=torch.contiguous_format)
        # k2 saves and prints labels_version.
        vars(self).update(
            _arcs=arcs, _tensor_attr={"scores": scores}, _non_tensor_attr={"labels_version": 0}
        )
        return self

    def __getattr__(self, name: str) -> Any:
        if name not in _RESERVED:  # which are absent while a copy is being made
            if name == "labels":
                return self._arcs.values()[:, 2]
            for attributes in (self._tensor_attr, self._non_tensor_attr):
                if name in attributes:
                    return attributes[name]
        raise AttributeError(
            f"Unknown attribute {name}; if it is a method of k2.Fsa, k2grad's fallback lacks it"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
            return
        if name in _RESERVED or hasattr(Fsa, name):
            raise AttributeError(f"{name} belongs to Fsa itself, and cannot be assigned")
        dtype = {"scores": torch.float32, "labels": torch.int32}.get(name)
        if dtype and not (isinstance(value, Tensor) and value.dtype == dtype and value.dim() == 1):
            found = (
                f"{value.dim()}-D {value.dtype}"
                if isinstance(value, Tensor)
                else type(value).__name__
            )
            raise TypeError(f"{name} must be a 1-D {dtype} tensor, not {found}")
        if not isinstance(value, Tensor | RaggedTensor):
            self._tensor_attr.pop(name, None)
            self._non_tensor_attr[name] = value
            return
        size = (value.dim0,) if isinstance(value, RaggedTensor) else tuple(value.shape)
        if size[:1] != (self.num_arcs,):
            raise ValueError(f"{name} has shape {size}, but the Fsa has {self.num_arcs} arcs")
        data = value.values if isinstance(value, RaggedTensor) else value
        check_same_device(name, data, "the Fsa", self._arcs.values())
        if name == "labels":
            self._set_labels(data)
        else:
            self._non_tensor_attr.pop(name, None)
            self._tensor_attr[name] = value

    def _set_labels(self, labels: Tensor) -> None:
        """As in k2, final arcs keep label -1, and a -1 on any other arc becomes 0."""
        arcs = ragged_arc.flatten(self._arcs)
        checked_arrays(arcs)
        if (labels < -1).any():
            raise ValueError(f"a label cannot be below -1, but one is {int(labels.min())}")
        finals = (arcs.state_splits.diff() - 1).repeat_interleave(
            arcs.arc_splits[arcs.state_splits.long()].diff().long()
        )
        arcs.values[:, 2] = labels.clamp(min=0).masked_fill(arcs.values[:, 1] == finals, -1)

    def __delattr__(self, name: str) -> None:
        if name == "scores" or (
            name not in self._tensor_attr and name not in self._non_tensor_attr
        ):
            raise AttributeError(f"the Fsa has no attribute {name} that can be deleted")
        self._tensor_attr.pop(name, None)
        self._non_tensor_attr.pop(name, None)

    def invert_(self) -> "Fsa":
        """Swap labels and aux_labels, and their symbol tables."""
        outputs = getattr(self, "aux_labels", None)
        if not isinstance(outputs, Tensor):
            raise ValueError("only an Fsa with a plain tensor of aux_labels can be inverted")
        self.clone().labels = outputs  # any error comes before anything has changed
        self.rename_tensor_attribute_("labels", "__swapped")
        self.rename_tensor_attribute_("aux_labels", "labels")
        return self.rename_tensor_attribute_("__swapped", "aux_labels")

    def invert(self) -> "Fsa":
        return self.clone().invert_()

    def draw(self, filename: str | None, title: str | None = None) -> Any:
        return drawing.draw(self, filename, title)

    def _rebuild(self, arcs: RaggedArc, convert: Callable[[Any], Any]) -> "Fsa":
        other = adopt(arcs)
        other._tensor_attr.update(
            {name: convert(value) for name, value in self._tensor_attr.items()}
        )
        other._non_tensor_attr.update(self._non_tensor_attr)
        return other

    def clone(self) -> "Fsa":
        return self._rebuild(self._arcs.clone(), lambda value: value.clone())

    def detach(self) -> "Fsa":
        return self._rebuild(
            self._arcs.clone(), lambda v: v.detach() if isinstance(v, Tensor) else v
        )

    def to(self, device: torch.device | str) -> "Fsa":
        arcs = self._arcs.to(device)
        if arcs.values() is self._arcs.values():
            return self
        return self._rebuild(arcs, lambda value: value.to(device))

    def __copy__(self) -> "Fsa":
        return self._rebuild(self._arcs.clone(), lambda value: value)

    def __getitem__(self, i: int) -> "Fsa":
        arcs, begin = self._arcs.index(0, as_int("the index", i))
        span = slice(begin, begin + arcs.num_elements())
        return self._rebuild(arcs.clone(), lambda value: value[span].clone())

    def __reduce__(self) -> tuple[Any, ...]:
        return Fsa.from_dict, (copyable_state(self),)

    @classmethod
    def from_dict(cls, dict_in: dict[str, Any]) -> "Fsa":
        if "arcs" not in dict_in:
            raise ValueError("the dict has no 'arcs', so it did not come from Fsa.as_dict")
        fsa = cls(dict_in["arcs"], dict_in.get("aux_labels"))
        for name, value in dict_in.items():
            if name not in ("arcs", "aux_labels"):
                setattr(fsa, name, value)
        return fsa

    @classmethod
    def from_str(
        cls,
        s: str,
        acceptor: bool | None = None,
        num_aux_labels: int | None = None,
        aux_label_names: Sequence[str] | None = None,
        ragged_label_names: Sequence[str] = (),
        openfst: bool = False,
    ) -> "Fsa":
        """Lines of `source dest label [aux labels] [ragged labels] [score]`, then a final state."""
        names = _aux_label_names(acceptor, num_aux_labels, aux_label_names)
        parsed = read_text.parse(s, len(names), len(ragged_label_names), openfst)
        fsa = adopt(ragged_arc.unflatten(parsed.arcs, single=True))
        values = [*parsed.aux_labels, *parsed.ragged_labels]
        for name, value in zip([*names, *ragged_label_names], values, strict=True):
            setattr(fsa, name, value)
        return fsa

    @classmethod
    def from_openfst(
        cls,
        s: str,
        acceptor: bool | None = None,
        num_aux_labels: int | None = None,
        aux_label_names: Sequence[str] | None = None,
        ragged_label_names: Sequence[str] = (),
    ) -> "Fsa":
        """OpenFst's text: costs, any start state, and a line `state [cost]` for each final one."""
        return cls.from_str(s, acceptor, num_aux_labels, aux_label_names, ragged_label_names, True)

    @staticmethod
    def from_fsas(fsas: Sequence["Fsa"]) -> "Fsa":
        return create_fsa_vec(fsas)

    def to_str(self, openfst: bool = False) -> str:
        return write_text.describe(self, openfst)

    def __str__(self) -> str:
        return self.to_str()


def adopt(arcs: RaggedArc) -> Fsa:
    """An Fsa that takes over arcs that are known to be valid."""
    return object.__new__(Fsa)._adopt(arcs)


def create_fsa_vec(fsas: Sequence[Fsa]) -> Fsa:
    """Join single graphs, with the same tensor attributes, into an FsaVec."""
    graphs = list(fsas)
    for i, fsa in enumerate(graphs):
        if not isinstance(fsa, Fsa) or len(fsa.shape) != 2:
            raise TypeError(f"graph {i} must be a single Fsa of the fallback")
    vector: Fsa = (
        join(graphs) if graphs else adopt(ragged_arc.unflatten(stateless_graphs(0), False))
    )
    return vector
