from support.commands import (  # noqa: F401
    clips,
    in_a_scratch_folder,
    peaked,
    references,
    run,
    word_list,
    write,
)
