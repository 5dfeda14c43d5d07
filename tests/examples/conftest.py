from support.commands import (  # noqa: F401
    in_a_scratch_folder,
    run,
)
