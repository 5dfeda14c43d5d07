"""pytest's `--k2` option, `k2` fixture and `real_k2` marker. Unused, they import nothing."""

from types import ModuleType

import pytest

import k2grad

_BACKENDS = {"auto": "auto", "real": "k2", "fallback": "fallback"}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--k2",
        choices=list(_BACKENDS),
        help="what `import k2` gives: real k2, k2grad's fallback, or (auto) real k2 if it imports",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    choice = early_config.known_args_namespace.k2  # this early, since a conftest may import k2
    if choice is None:
        return
    environment = pytest.MonkeyPatch()
    environment.setenv("K2GRAD_BACKEND", _BACKENDS[choice])
    early_config.add_cleanup(environment.undo)
    try:
        if k2grad.get_backend().__name__ != "k2":
            k2grad.fallback.install()
            early_config.add_cleanup(k2grad.fallback.uninstall)
    except (ImportError, RuntimeError) as error:
        raise pytest.UsageError(f"--k2={choice}: {error}") from error


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "real_k2: skip the test unless `import k2` gives real k2")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("real_k2"):
        from k2grad.selection import import_k2

        try:
            is_real = import_k2().__name__ == "k2"
        except (Exception, SystemExit):  # a broken k2 fails in many ways
            is_real = False
        if not is_real:
            pytest.skip("needs real k2")


@pytest.fixture(scope="session")
def k2() -> ModuleType:
    """Real k2 or the fallback, as `--k2` or K2GRAD_BACKEND chooses."""
    return k2grad.get_backend()
