"""Takes out of a text what may tell who the user is, or where, or let someone in."""

import contextlib
import getpass
import os
import platform
import re

_SECRET_NAME = re.compile(r"TOKEN|KEY|SECRET|PASS|_PWD|CREDENTIAL|AUTH|COOKIE", re.I)
_SHORTEST_SECRET = 6  # TOKENIZERS_PARALLELISM=false is none
_FOLDER = r"(?:[^\s/\\\"':]|(?<![,;.]) (?![/\\]))*"  # It may have spaces, as in /mnt/c/Users/A B/.
_PATTERNS = {
    r"\b[a-z][a-z0-9+.-]*://\S+": "<url>",
    r"\b(GPU|MIG)-(GPU-)?[0-9a-f][0-9a-f/-]*(?![g-z])": r"\1-<id>",
    r"\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b": "<id>",
    r"(?<!dnn )(?<!version )(?<!\.so\.)\b\d{1,3}(\.\d{1,3}){3}\b": "<address>",
    r"\b[0-9a-f]{1,4}(::?[0-9a-f]{1,4}){3,}\b": "<address>",
    rf"(?<![\w.>])(?!/dev/|/proc/|/sys/)([a-z]:)?[/\\]({_FOLDER}[/\\])+": "<folder>/",
    r"\b(hf|gh[a-z]|sk)[_-][\w-]{16,}": "<secret>",
    r"\b(?!_Z)(?=[\w-]*\d)[\w-]*[a-z0-9]{24,}[\w-]*": "<secret>",  # but no symbol of C++
}


def redact(text: str) -> str:
    """Replace secrets, URLs, addresses, ids of GPUs, folders, and the names of the user and the host."""
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "<secret>")
    if len(home := os.path.expanduser("~")) > 1:
        text = text.replace(home, "/<home>")  # The pattern for folders spares the last part of a path.
    for pattern, stand_in in _PATTERNS.items():
        text = re.sub(pattern, stand_in, text, flags=re.I)
    for name, stand_in in _names().items():
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", stand_in, text)
    return text


def _names() -> dict[str, str]:
    node = platform.node()
    names = {node: "<host>", node.partition(".")[0]: "<host>"}
    with contextlib.suppress(KeyError, OSError, ImportError):  # A container's user may have no name.
        names[getpass.getuser()] = "<user>"
    return {name: stand_in for name, stand_in in names.items() if name}
