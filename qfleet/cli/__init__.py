"""The `qfleet` command."""

import gc
import os
import sys
from collections.abc import Sequence

from qfleet.cli.parser import parse
from qfleet.config.stored import conceal_pairs
from qfleet.errors import InputError, RunError, called_from_command, concealing_errors, notify
from qfleet.system.output import outliving_readers


@outliving_readers()
def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and gives its exit status: 0 done, 1 failed, 2 bad input, 130 interrupted.

    Other exceptions, such as those of the user's own code, keep their traceback.
    """
    # Importing and tracing make millions of objects that last. Searching them over and over for
    # cycles would take a quarter of the start.
    gc.set_threshold(100_000)
    words = sys.argv[1:] if argv is None else argv
    conceal_pairs(word for word in words if not os.path.exists(word))
    try:
        with called_from_command(), concealing_errors():
            command, arguments = parse(words)
            command(**arguments)
    except InputError as error:
        notify(f"error: {error}")
        return 2
    except RunError as error:
        cause, _, traceback = str(error).partition("\n")
        notify(f"error: {cause}", traceback)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
