"""k2.Fsa. It keeps no results, so none goes stale."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from k2grad.autograd import scores as scoring
from k2grad.autograd.attributes import copyable_state, join
from k2grad.backend.arcs import MAX_INT32, score_column, stateless_graphs
from k2grad.backend.checks import check_arcs, checked_arrays
from k2grad.backend.interface import Arcs
from k2grad.fallback.graphs import drawing, fsa_properties, read_text, write_text
from k2grad.fallback.kernels.arcs import fit_labels
from k2grad.fallback.tensors import ragged_arc
from k2grad.fallback.tensors.ragged import RaggedTensor
from k2grad.fallback.tensors.ragged_arc import RaggedArc
from k2grad.ops.dag.sweep import best_arcs, make_dag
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


class Fsa:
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

    _arcs: RaggedArc
    _tensor_attr: dict[str, Any]
    _non_tensor_attr: dict[str, Any]
    scores: Tensor
    labels: Tensor

    def __init__(
        self,
        arcs: Tensor | RaggedArc,
        aux_labels: Tensor | RaggedTensor | None = None,
        properties: int | None = None,
    ) -> None:
        own = arcs.clone() if isinstance(arcs, RaggedArc) else ragged_arc.from_tensor(arcs)
        check_arcs(own._flat, MAX_INT32)
        vars(self).update(vars(adopt(own._flat, own._is_single)))
        if aux_labels is not None:
            self.aux_labels = aux_labels.int() if isinstance(aux_labels, Tensor) else aux_labels

    def __getattr__(self, name: str) -> Any:
        if name not in _RESERVED:  # which are absent while a copy is being made
            if name == "labels":
                return self._arcs._flat.values.select(1, 2)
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
            is_tensor = isinstance(value, Tensor)
            found = f"{value.dim()}-D {value.dtype}" if is_tensor else type(value).__name__
            raise TypeError(f"{name} must be a 1-D {dtype} tensor, not {found}")
        if not isinstance(value, Tensor | RaggedTensor):
            self._tensor_attr.pop(name, None)
            self._non_tensor_attr[name] = value
            return
        size = (value.dim0,) if isinstance(value, RaggedTensor) else tuple(value.shape)
        if size[:1] != (self.num_arcs,):
            raise ValueError(f"{name} has shape {size}, but the Fsa has {self.num_arcs} arcs")
        data = value.values if isinstance(value, RaggedTensor) else value
        check_same_device(name, data, "the Fsa", self._arcs._flat.values)
        if name == "labels":
            self._set_labels(data)
        else:
            self._non_tensor_attr.pop(name, None)
            self._tensor_attr[name] = value

    def _set_labels(self, labels: Tensor) -> None:
        """As in k2, final arcs keep label -1, and a -1 on any other arc becomes 0."""
        arcs = self._arcs._flat
        fitted = labels.cpu().numpy().copy()
        if (least := fit_labels(*checked_arrays(arcs), fitted)) < -1:
            raise ValueError(f"a label cannot be below -1, but one is {least}")
        arcs.values.select(1, 2).copy_(torch.from_numpy(fitted))

    def __delattr__(self, name: str) -> None:
        if name == "scores" or name not in self._tensor_attr | self._non_tensor_attr:
            raise AttributeError(f"the Fsa has no attribute {name} that can be deleted")
        self._tensor_attr.pop(name, None)
        self._non_tensor_attr.pop(name, None)

    @property
    def arcs(self) -> RaggedArc:
        """The arcs as a `RaggedArc`, whose `values()` hold the present scores."""
        self._arcs._scores = self._tensor_attr["scores"].detach()
        return self._arcs

    @property
    def shape(self) -> tuple[int | None, ...]:
        """`(num_states, None)` for a single Fsa, and `(num_fsas, None, None)` for an FsaVec."""
        size = self._arcs.dim0()
        return (size, None) if self._arcs._is_single else (size, None, None)

    @property
    def num_arcs(self) -> int:
        """The number of arcs, over all graphs."""
        return self._arcs._flat.values.shape[0]

    @property
    def device(self) -> torch.device:
        """The device of the arcs and the tensor attributes."""
        return self._arcs._flat.values.device

    @property
    def properties(self) -> int:
        """The bits of `fsa_properties` that hold for every graph, computed at each access."""
        return fsa_properties._compute(self._arcs._flat)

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

    def requires_grad_(self, requires_grad: bool) -> "Fsa":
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
        items = self._tensor_attr.items()
        return iter([item for item in items if include_scores or item[0] != "scores"])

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
        filler: float = self._non_tensor_attr.get(f"{attribute_name}_filler", 0)
        if attribute_name == "aux_labels" and filler != 0:
            raise ValueError("the filler of aux_labels must be 0")
        return filler

    def rename_tensor_attribute_(self, src_name: str, dest_name: str) -> "Fsa":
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

    def _rename_others(self, src_name: str, dest_name: str) -> "Fsa":
        plain, moved = self._non_tensor_attr, {}
        for name in list(plain):
            if name.startswith(src_name):
                moved[dest_name + name.removeprefix(src_name)] = plain.pop(name)
            elif name.startswith(dest_name):
                del plain[name]
        plain.update(moved)
        return self

    def convert_attr_to_ragged_(self, name: str, remove_eps: bool = True) -> "Fsa":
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
        by_state = RaggedTensor(self._arcs.shape(), scores.to(self.device))
        self.scores = by_state.normalize(use_log=True).values

    def get_tot_scores(self, use_double_scores: bool, log_semiring: bool) -> Tensor:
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

    def get_forward_scores(self, use_double_scores: bool, log_semiring: bool) -> Tensor:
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

    def get_backward_scores(self, use_double_scores: bool, log_semiring: bool) -> Tensor:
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

    def get_arc_post(self, use_double_scores: bool, log_semiring: bool) -> Tensor:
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
        graphs = make_dag(*checked_arrays(self._arcs._flat))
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
        dot = drawing.to_dot(self, title)
        if filename:
            path = Path(filename)
            if not path.suffix:
                raise ValueError(f"{path} needs a suffix that names a format, such as .svg or .png")
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                rendered = Path(folder) / path.name
                rendered.write_bytes(dot.pipe(format=path.suffix[1:]))
                rendered.replace(path)
        return dot

    def _rebuild(self, arcs: Arcs, convert: Callable[[Any], Any], single: bool = False) -> "Fsa":
        """An Fsa that takes over these arcs, with each tensor attribute converted."""
        tensors = {name: convert(value) for name, value in self._tensor_attr.items()}
        other = adopt(arcs, single or self._arcs._is_single, tensors["scores"])
        vars(other).update(_tensor_attr=tensors, _non_tensor_attr=dict(self._non_tensor_attr))
        return other

    def clone(self) -> "Fsa":
        """Return a copy with its own arcs and tensor attributes. Gradients flow back through it."""
        return self._rebuild(self._arcs._flat.clone(), lambda value: value.clone())

    def detach(self) -> "Fsa":
        """Return an Fsa with its own arcs, whose scores and tensor attributes are detached.

        As with `Tensor.detach`, those tensors share memory with this Fsa's. Ragged attributes are
        passed along as they are.
        """
        return self._rebuild(
            self._arcs._flat.clone(), lambda v: v.detach() if isinstance(v, Tensor) else v
        )

    def to(self, device: torch.device | str) -> "Fsa":
        """Move the arcs and the tensor attributes to a device, differentiably.

        Args:
            device: The device to move to.

        Returns:
            This Fsa if it is already there, and otherwise a copy.
        """
        arcs = self._arcs._flat.to(device)
        if arcs is self._arcs._flat:
            return self
        return self._rebuild(arcs, lambda value: value.to(device))

    def __copy__(self) -> "Fsa":
        return self._rebuild(self._arcs._flat.clone(), lambda value: value)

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
        return self._rebuild(arcs._flat.clone(), lambda value: value[span].clone(), single=True)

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
        arcs, values = read_text.parse(s, count, len(ragged_label_names), openfst)
        fsa = adopt(arcs, single=True)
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

    __str__ = to_str


def check_fsa(name: str, fsa: object) -> None:
    if not isinstance(fsa, Fsa):
        kind = f"{type(fsa).__module__}.{type(fsa).__name__}"
        raise TypeError(f"{name} must be an Fsa of k2grad's fallback, not {kind}")


def adopt(arcs: Arcs, single: bool, scores: Tensor | None = None) -> Fsa:
    """An Fsa that takes over arcs that are known to be valid. Its scores are theirs by default."""
    if scores is None:
        scores = score_column(arcs.values).clone(memory_format=torch.contiguous_format)
    fsa, ragged = object.__new__(Fsa), ragged_arc.unflatten(arcs, single)
    vars(fsa).update(_arcs=ragged, _tensor_attr={"scores": scores}, _non_tensor_attr={})
    return fsa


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
        if not isinstance(fsa, Fsa) or not fsa._arcs._is_single:
            raise TypeError(f"graph {i} must be a single Fsa of the fallback")
    return join(graphs) if graphs else adopt(stateless_graphs(0), single=False)
