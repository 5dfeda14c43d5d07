import numpy as np
import pytest

from support.commands import (  # noqa: F401
    clips,
    in_a_scratch_folder,
    peaked,
    references,
    run,
    word_list,
)


@pytest.fixture
def one_clip(clips):  # noqa: F811
    """The arguments for one.npy, which says HE WAS NOT AN ILL DISPOSED YOUNG MAN."""
    np.save("one.npy", np.load(clips[0])["librivox-0880"])
    return "one.npy", "--tokens", clips[0].with_name("tokens.txt")
