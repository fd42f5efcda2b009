"""The start of a submitted script's process. It is `python SCRIPT`, with imports from the copies.

It loads little, so that the script may still set variables before it imports torch.
"""

import json
import os
import signal
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from cltoolkit.base import frozen
from cltoolkit.base.parent import end_with


def main() -> None:
    """`sys.argv` has the parent's process id, the copies and the edited configs as
    JSON, the script and its arguments."""
    _, parent, copies, script, *arguments = sys.argv
    end_with(int(parent), signal.SIGKILL)  # or it would disturb the next attempt
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(script))
    trees, edited = json.loads(copies)
    frozen.import_from({Path(folder): Path(copy) for folder, copy in trees})
    frozen.refuse_reading(edited)
    # Not runpy, whose __main__ is gone by the time that an exit handler pickles its classes.
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = script
    module.__loader__ = SourceFileLoader("__main__", script)
    exec(compile(Path(script).read_bytes(), script, "exec", dont_inherit=True), vars(module))
