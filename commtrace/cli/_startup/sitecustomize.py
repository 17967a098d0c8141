"""Python runs this as it starts, in every process under `commtrace run` or `commtrace exec`.

That may be any Python of any environment, so this file imports next to nothing, loads in Python 2 as well,
and has its types in comments. commtrace itself is loaded only once the process imports torch.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


class _TorchWatcher:
    """An import finder that finds nothing. It stays, since removing it would make Python skip the next."""

    def __init__(self, command):
        # type: (str) -> None
        self._commands = [command]

    def find_spec(self, name, path=None, target=None):
        # type: (str, object, object) -> None
        if name == "torch.distributed" and self._commands:
            try:
                _import_commtrace()
                from commtrace.cli._following import follow_child

                follow_child(self._commands.pop())
            except (ImportError, ValueError, TypeError) as error:
                self._commands = []
                sys.stderr.write("commtrace: warning: the job goes on untraced: " + str(error) + "\n")


def _import_commtrace():
    # type: () -> None
    """Loads the commtrace that started the job, unless this environment has one that can follow it."""
    from importlib import util

    if "commtrace" in sys.modules:
        return
    own = util.find_spec("commtrace")
    if own and own.origin and os.path.isdir(os.path.join(os.path.dirname(own.origin), "cli", "_startup")):
        return
    package = os.path.dirname(os.path.dirname(_HERE))
    spec = util.spec_from_file_location("commtrace", os.path.join(package, "__init__.py"))
    if spec and spec.loader:
        module = sys.modules["commtrace"] = util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _give_way():
    # type: () -> None
    """Runs the sitecustomize that this one hides. If there is none, Python ignores the ImportError."""
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    # The reference keeps Python 2 from clearing this module while it runs.
    this = sys.modules.pop("sitecustomize")  # noqa: F841
    __import__("sitecustomize")


if __name__ == "sitecustomize":
    if os.environ.get("PYTHON_COMMTRACE") and sys.version_info[:2] >= (3, 10):
        _watcher = _TorchWatcher(os.environ["PYTHON_COMMTRACE"])
        sys.meta_path.insert(0, _watcher)
        if "torch.distributed" in sys.modules:  # by a .pth file
            _watcher.find_spec("torch.distributed")
    _give_way()
