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
from k2grad.fallback.kernels.arcs import fit_labels
from k2grad.fallback.tensors import ragged_arc
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.fallback.tensors.ragged_arc import RaggedArc
from k2grad.runtime.checks import as_int, check_same_device

_RESERVED = ("_arcs", "_tensor_attr", "_non_tensor_attr")
# k2's count of edits to the labels, which older files hold. Nothing here can go stale.
_LABELS_VERSION = "labels_version"


def get_aux_label_info(
    acceptor: bool | None, num_aux_labels: int | None, aux_label_names: Sequence[str] | None
) -> tuple[int, list[str]]:
    """The number and the names of the aux labels that `Fsa.from_str` reads."""
    if sum(given is not None for given in (acceptor, num_aux_labels, aux_label_names)) > 1:
        raise ValueError("give only one of acceptor, num_aux_labels and aux_label_names")
    if aux_label_names is not None:
        return len(aux_label_names), list(aux_label_names)
    count = int(acceptor is not None and not acceptor) if num_aux_labels is None else num_aux_labels
    if count < 0:
        raise ValueError(f"num_aux_labels cannot be negative, but is {count}")
    return count, [f"aux_labels{i + 1}" if i else "aux_labels" for i in range(count)]


class Fsa(FsaBase):
    """A weighted graph, or a vector of graphs, whose scores can have gradients.

    A single Fsa has axes `[state][arc]`, and an FsaVec has axes `[fsa][state][arc]`. In each graph,
    state 0 is the start and the last state is the final one. Exactly the arcs into the final state
    have label -1, and label 0 is epsilon. A path's score is the sum of its arcs' scores, and higher
    is better. Most graphs come from `Fsa.from_str`, a builder such as `ctc_graph`, or an algorithm.

    Assigning a tensor or a ragged tensor with an entry for each arc makes an attribute, which
    follows the arcs through algorithms. Any other value, such as a symbol table in `labels_sym`, is
    passed along as it is. An Fsa with the attribute `aux_labels` is a transducer, and those are its
    outputs.

    Args:
        arcs: An int32 tensor (num_arcs, 4) whose rows hold the source, the destination, the label
            and the bits of a float32 score, ordered by source. It can also be the result of
            `arcs_as_tensor`, or another graph's `arcs`. It is copied.
        aux_labels: The output labels, as a tensor (num_arcs,), which is converted to int32, or as a
            ragged tensor with a list for each arc.
        properties: Accepted for k2's sake. It has no effect.

    Attributes:
        scores (Tensor): The score of each arc, float32 (num_arcs,). It can be assigned.
        labels (Tensor): The label of each arc, int32 (num_arcs,). It can be assigned. As in k2,
            final arcs then keep -1, and a -1 on any other arc becomes 0.

    Raises:
        TypeError: If `arcs` is not int32.
        ValueError: If the arcs are out of order or break the rule for label -1, or `aux_labels` has
            another length.

    Examples:
        >>> from k2grad import fallback as k2
        >>> fsa = k2.Fsa.from_str('''
        ...     0 1 1 0.5
        ...     0 1 2 1.5
        ...     1 2 -1 0
        ...     2
        ... ''').requires_grad_(True)
        >>> fsa.shape, fsa.labels.tolist()
        ((3, None), [1, 2, -1])
        >>> best = fsa.get_tot_scores(use_double_scores=True, log_semiring=False)
        >>> best.sum().backward()
        >>> best.tolist(), fsa.grad.tolist()
        ([1.5], [0.0, 1.0, 1.0])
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
        scores = score_column(arcs._values).clone(memory_format=torch.contiguous_format)
        vars(self).update(_arcs=arcs, _tensor_attr={"scores": scores}, _non_tensor_attr={})
        return self

    def __getattr__(self, name: str) -> Any:
        if name not in _RESERVED:  # which are absent while a copy is being made
            if name == "labels":
                return self._arcs._values[:, 2]
            if name == _LABELS_VERSION:
                return 0
            if name in self._tensor_attr:
                return self._tensor_attr[name]
            if name in self._non_tensor_attr:
                return self._non_tensor_attr[name]
        raise AttributeError(
            f"Unknown attribute {name}; if it is a method of k2.Fsa, k2grad's fallback lacks it"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
            return
        if name == _LABELS_VERSION:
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
        check_same_device(name, data, "the Fsa", self._arcs._values)
        if name == "labels":
            self._set_labels(data)
        else:
            self._non_tensor_attr.pop(name, None)
            self._tensor_attr[name] = value

    def _set_labels(self, labels: Tensor) -> None:
        """As in k2, final arcs keep label -1, and a -1 on any other arc becomes 0."""
        arcs = ragged_arc.flatten(self._arcs)
        fitted = labels.cpu().numpy().copy()
        if (least := fit_labels(*checked_arrays(arcs), fitted)) < -1:
            raise ValueError(f"a label cannot be below -1, but one is {least}")
        arcs.values.select(1, 2).copy_(torch.from_numpy(fitted))

    def __delattr__(self, name: str) -> None:
        if name == "scores" or (
            name not in self._tensor_attr and name not in self._non_tensor_attr
        ):
            raise AttributeError(f"the Fsa has no attribute {name} that can be deleted")
        self._tensor_attr.pop(name, None)
        self._non_tensor_attr.pop(name, None)

    def invert_(self) -> "Fsa":
        """Swap `labels` and `aux_labels`, and their symbol tables, in place.

        Returns:
            This Fsa.

        Raises:
            ValueError: If `aux_labels` is missing or ragged, or has a value below -1. The function
                `invert` takes ragged ones.
        """
        outputs = getattr(self, "aux_labels", None)
        if not isinstance(outputs, Tensor):
            raise ValueError("only an Fsa with a plain tensor of aux_labels can be inverted")
        inputs = self.labels.clone()
        self.labels = outputs  # any error comes before anything has changed
        del self._tensor_attr["aux_labels"]
        self._tensor_attr["aux_labels"] = inputs
        self._rename_others("labels", "__swapped")._rename_others("aux_labels", "labels")
        return self._rename_others("__swapped", "aux_labels")

    def invert(self) -> "Fsa":
        """Return a copy with `labels` and `aux_labels` swapped, as `invert_` swaps them."""
        return self.clone().invert_()

    def draw(self, filename: str | None, title: str | None = None) -> Any:
        """Draw a single Fsa with Graphviz, as `to_dot` does, and render it to a file.

        Args:
            filename: The file to write, in the format of its suffix, such as `.svg` or `.png`. This
                needs Graphviz's `dot` program. None writes no file.
            title: A caption for the drawing.

        Returns:
            A `graphviz.Digraph`, which a notebook displays.

        Raises:
            ImportError: If the graphviz package, from k2grad's `draw` extra, is missing.
            ValueError: If this is an FsaVec, or `filename` has no suffix.
        """
        return drawing.draw(self, filename, title)

    def _rebuild(self, arcs: RaggedArc, convert: Callable[[Any], object]) -> "Fsa":
        other, others = object.__new__(Fsa), dict(self._non_tensor_attr)
        tensors = {name: convert(value) for name, value in self._tensor_attr.items()}
        vars(other).update(_arcs=arcs, _tensor_attr=tensors, _non_tensor_attr=others)
        return other

    def clone(self) -> "Fsa":
        """Return a copy with its own arcs and tensor attributes. Gradients flow back through it."""
        return self._rebuild(self._arcs.clone(), lambda value: value.clone())

    def detach(self) -> "Fsa":
        """Return an Fsa with its own arcs, whose scores and tensor attributes are detached.

        As with `Tensor.detach`, those tensors share memory with this Fsa's. Ragged attributes are
        passed along as they are.
        """
        return self._rebuild(
            self._arcs.clone(), lambda v: v.detach() if isinstance(v, Tensor) else v
        )

    def to(self, device: torch.device | str) -> "Fsa":
        """Move the arcs and the tensor attributes to a device, differentiably.

        Args:
            device: The device to move to.

        Returns:
            This Fsa if it is already there, and otherwise a copy.
        """
        arcs = self._arcs.to(device)
        if arcs._values is self._arcs._values:
            return self
        return self._rebuild(arcs, lambda value: value.to(device))

    def __copy__(self) -> "Fsa":
        return self._rebuild(self._arcs.clone(), lambda value: value)

    def __getitem__(self, i: int) -> "Fsa":
        """Copy one graph out of an FsaVec, with its attributes, differentiably.

        Args:
            i: The number of the graph. It cannot be negative.

        Returns:
            A single Fsa.

        Raises:
            IndexError: If there is no such graph.
            ValueError: If this is a single Fsa.
        """
        arcs, begin = self._arcs.index(0, as_int("the index", i))
        span = slice(begin, begin + arcs.num_elements())
        return self._rebuild(arcs.clone(), lambda value: value[span].clone())

    def __reduce__(self) -> tuple[object, ...]:
        return Fsa.from_dict, (copyable_state(self),)

    @classmethod
    def from_dict(cls, dict_in: dict[str, Any]) -> "Fsa":
        """Rebuild an Fsa or an FsaVec from the result of `as_dict`.

        Args:
            dict_in: The arcs under the key "arcs". Every other entry becomes an attribute.

        Returns:
            The graph, on the device of its arcs.

        Raises:
            ValueError: If the arcs are missing or invalid.
        """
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
        """Read a single Fsa from text.

        Each arc is a line `source dest label [aux labels] [ragged labels] [score]`, and a missing
        score is 0. Arcs are ordered by source, and the first leaves state 0. The last line holds
        just the final state, which has the highest number.

        Give at most one of `acceptor`, `num_aux_labels` and `aux_label_names`. With none of them,
        there are no aux labels.

        Args:
            s: The text.
            acceptor: False reads one column of `aux_labels`, and True reads none.
            num_aux_labels: The number of columns of aux labels. They become the int32 attributes
                `aux_labels`, `aux_labels2`, `aux_labels3` and so on.
            aux_label_names: An attribute name for each column of aux labels.
            ragged_label_names: An attribute name for each column of lists, such as `[ 1 2 ]`.
            openfst: Whether the text is in OpenFst's format; see `from_openfst`.

        Returns:
            The Fsa, on the CPU.

        Raises:
            ValueError: If the text is malformed, in which case the message names the line, or if
                the aux labels are described twice.

        Examples:
            >>> from k2grad import fallback as k2
            >>> fst = k2.Fsa.from_str('''
            ...     0 1 1 10 -0.5
            ...     1 2 -1 -1 0
            ...     2
            ... ''', acceptor=False)
            >>> fst.labels.tolist(), fst.aux_labels.tolist(), fst.scores.tolist()
            ([1, -1], [10, -1], [-0.5, 0.0])
        """
        count, names = get_aux_label_info(acceptor, num_aux_labels, aux_label_names)
        parsed = read_text.parse(s, count, len(ragged_label_names), openfst)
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
        """Read a single Fsa from text in OpenFst's format.

        Arcs are written as for `from_str`, but in any order and with costs, which are negated into
        scores. The first line's state is the start, and swaps numbers with state 0. Each line
        `state [cost]` marks a final state, which gets an arc with label -1 to a new last state.
        A cost of infinity marks a state that is not final.

        Args:
            s: The text, with numbers for labels.
            acceptor: As in `from_str`.
            num_aux_labels: As in `from_str`.
            aux_label_names: As in `from_str`.
            ragged_label_names: As in `from_str`.

        Returns:
            The Fsa, on the CPU.

        Raises:
            ValueError: If the text is malformed or has no final state. The message names the line.
        """
        return cls.from_str(s, acceptor, num_aux_labels, aux_label_names, ragged_label_names, True)

    @staticmethod
    def from_fsas(fsas: Sequence["Fsa"]) -> "Fsa":
        """Join single graphs into an FsaVec, as `create_fsa_vec` does.

        Args:
            fsas: Single graphs with the same tensor attributes.

        Returns:
            The FsaVec.

        Raises:
            TypeError: If one of them is not a single graph.
        """
        return create_fsa_vec(fsas)

    def to_str(self, openfst: bool = False) -> str:
        """Describe the arcs, properties and attributes for a person to read, as `print` does.

        For text that `from_str` can read back, use the function `to_str`.

        Args:
            openfst: Whether to list the arcs in OpenFst's format.

        Returns:
            The description, with scores to six digits.
        """
        return write_text.describe(self, openfst)

    def __str__(self) -> str:
        return self.to_str()


def check_fsa(name: str, fsa: object) -> None:
    if not isinstance(fsa, Fsa):
        kind = f"{type(fsa).__module__}.{type(fsa).__name__}"
        raise TypeError(f"{name} must be an Fsa of k2grad's fallback, not {kind}")


def adopt(arcs: RaggedArc) -> Fsa:
    """An Fsa that takes over arcs that are known to be valid."""
    return object.__new__(Fsa)._adopt(arcs)


def create_fsa_vec(fsas: Sequence[Fsa]) -> Fsa:
    """Join single graphs into an FsaVec, differentiably.

    Args:
        fsas: Single graphs on one device, with the same tensor attributes. The list can be empty.

    Returns:
        An FsaVec with axes `[fsa][state][arc]`. Its scores and tensor attributes are those of the
            graphs, end to end.

    Raises:
        TypeError: If an item is not a single Fsa of the fallback. `cat` joins FsaVecs.
        ValueError: If the graphs differ in device, in which tensor attributes they have, or in the
            value of another attribute.

    Examples:
        >>> from k2grad import fallback as k2
        >>> vec = k2.create_fsa_vec([k2.linear_fsa([1, 2]), k2.linear_fsa([3])])
        >>> vec.shape, vec.labels.tolist()
        ((2, None, None), [1, 2, -1, 3, -1])
        >>> vec[1].labels.tolist()
        [3, -1]
    """
    graphs = list(fsas)
    for i, fsa in enumerate(graphs):
        if not isinstance(fsa, Fsa) or len(fsa.shape) != 2:
            raise TypeError(f"graph {i} must be a single Fsa of the fallback")
    vector: Fsa = (
        join(graphs) if graphs else adopt(ragged_arc.unflatten(stateless_graphs(0), False))
    )
    return vector
