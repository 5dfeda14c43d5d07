"""Draws a graph with Graphviz."""

from typing import Any

from k2grad.runtime.k2_types import Fsa


def _spell(labels: int | list[int], symbols: Any) -> str:
    listed = labels if isinstance(labels, list) else [labels]
    words = [
        str(label if symbols is None or label not in symbols else symbols[label])
        for label in listed
    ]
    return " ".join("ε" if word == "<eps>" else word for word in words) or "ε"


def to_dot(fsa: Fsa, title: str | None = None) -> Any:
    """Draw a single Fsa as a Graphviz graph.

    Each arc shows `label/score`, or `label:aux_label/score`. Labels are spelled with the symbol
    tables in `labels_sym` and `aux_labels_sym`, if the Fsa has them.

    Args:
        fsa: A single Fsa.
        title: A caption for the drawing.

    Returns:
        A `graphviz.Digraph`, which a notebook displays. `Fsa.draw` also writes a file.

    Raises:
        ImportError: If the graphviz package, from k2grad's `draw` extra, is missing.
        ValueError: If `fsa` is an FsaVec.
    """
    try:
        import graphviz
    except ImportError as error:
        raise ImportError(
            "drawing needs the graphviz package: install k2grad's `draw` extra"
        ) from error
    if len(fsa.shape) != 2:
        raise ValueError("only a single Fsa can be drawn; index the FsaVec")
    is_transducer = hasattr(fsa, "aux_labels")
    dot = graphviz.Digraph("WFST" if is_transducer else "WFSA", graph_attr={"rankdir": "LR"})
    if title is not None:
        dot.graph_attr["label"] = graphviz.escape(title)  # so that no text reads as markup
    arcs = fsa.arcs.values()[:, :3]
    for state in arcs[:, :2].unique().tolist():
        dot.node(str(state), shape="doublecircle" if state == fsa.arcs.dim0() - 1 else "circle")
    outputs = fsa.aux_labels.tolist() if is_transducer else [None] * len(arcs)
    for (source, dest, label), output, score in zip(
        arcs.tolist(), outputs, fsa.scores.tolist(), strict=True
    ):
        text = _spell(label, getattr(fsa, "labels_sym", None))
        if output is not None:
            text += ":" + _spell(output, getattr(fsa, "aux_labels_sym", None))
        text = f"{text}/{round(score, 2):g}".replace("&", "&amp;")
        dot.edge(str(source), str(dest), label=graphviz.escape(text))
    return dot
