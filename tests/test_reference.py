"""The docstrings of the public callables: they are whole, and their examples run."""

import dataclasses
import doctest
import importlib
import inspect
import re

import pytest

import k2grad
from k2grad.decoding.decoder import Stream
from k2grad.decoding.results import Alignment, Hypothesis, Word
from k2grad.fallback.tensors.ragged_arc import RaggedArc
from support.release import MODULES, is_ours


def walk(path, value):
    """Each function, class, method and property of ours at or under `value`."""
    if inspect.ismodule(value):
        own = [n for n, x in vars(value).items() if getattr(x, "__module__", 0) == value.__name__]
        names = getattr(value, "__all__", own)
    else:
        value = value.fget if isinstance(value, property) else value
        if not (is_ours(value) and (inspect.isclass(value) or inspect.isroutine(value))):
            return
        yield path, value
        names = dir(value) if inspect.isclass(value) else []
    for name in names:
        if name[0] != "_" and name != "apply":  # which is torch's
            yield from walk(f"{path}.{name}", getattr(value, name))


def public():
    modules = {
        path: importlib.import_module(path) for path in [*MODULES.split(), "k2grad.decoding"]
    }
    # What public calls return, and no module exports.
    modules |= {each.__name__: each for each in (Stream, Hypothesis, Alignment, Word, RaggedArc)}
    found = {value: path for each in modules.items() for path, value in walk(*each)}
    return {path: value for value, path in found.items()}


PUBLIC = public()
WITH_EXAMPLES = [path for path, value in PUBLIC.items() if ">>>" in (value.__doc__ or "")]


def faults(value):
    text = inspect.cleandoc(value.__doc__ or "")
    if not text:
        yield "no docstring"
    function = value.__init__ if inspect.isclass(value) else value
    if not is_ours(function) or value in (k2grad.PreparedGraphs, Stream):  # not made by users
        return
    signature = inspect.signature(function)
    names = list(signature.parameters)
    if names[:1] == ["self"]:
        del names[0]
    section = text.partition("\nArgs:\n")[2].partition("\n\n")[0]
    if (listed := re.findall(r"^    \**(\w+):", section, re.MULTILINE)) != names:
        yield f"Args has {listed}, not {names}"
    if names and signature.return_annotation not in (None, "None") and "\nReturns:" not in text:
        yield "no Returns"
    source = "" if dataclasses.is_dataclass(value) else inspect.getsource(function)
    raised = set(re.findall(r"\braise (\w+Error)\b", source))
    if missing := raised - set(re.findall(r"(\w+):", text.partition("\nRaises:\n")[2])):
        yield f"Raises lacks {sorted(missing)}"


def test_every_public_callable_is_documented():
    assert {"k2grad.fallback.Fsa.get_tot_scores", "k2grad.nn.CTCLoss.forward"} <= set(PUBLIC)
    assert [f"{path}: {fault}" for path, value in PUBLIC.items() for fault in faults(value)] == []


def test_help_names_the_type_of_a_graph():
    assert "Fsa" in str(inspect.signature(k2grad.intersect_dense).return_annotation)


@pytest.mark.parametrize("path", WITH_EXAMPLES)
def test_the_example_runs(path):
    example = doctest.DocTestParser().get_doctest(PUBLIC[path].__doc__, {}, path, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed
