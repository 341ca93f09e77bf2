"""TensorBoard's default folder. It is named by the second, and all the files in it are shown as one run."""

import functools
import itertools
import os
import socket
import time
from types import ModuleType
from typing import Any

from nbgpu._files.library_files import OWNERS
from nbgpu._util.libraries import in_worker

OWNERS.add(f"{__name__}:_new_folder")  # It must see the folders of later passes too.


def give_own_default_folder(module_name: str) -> None:
    """Give each `SummaryWriter` of that module its own folder, also where workers make two at once."""

    @in_worker(module_name)
    def wrap(module: ModuleType) -> None:
        usual = module.SummaryWriter.__init__

        @functools.wraps(usual)
        def start(writer: object, *args: Any, **keywords: Any) -> None:
            given = dict(zip(("log_dir", "comment"), args, strict=False)) | keywords
            if not (given.get("log_dir") or given.get("logdir")) and given.get("write_to_disk", True):
                args = _new_folder(given.get("comment") or ""), *args[1:]
                keywords = {name: keywords[name] for name in keywords.keys() - {"log_dir", "logdir"}}
            usual(writer, *args, **keywords)

        module.SummaryWriter.__init__ = start


def _new_folder(comment: str) -> str:
    usual = os.path.join("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}")
    for folder in itertools.chain([usual], (f"{usual}_{number}" for number in itertools.count(2))):
        try:
            os.makedirs(folder)
        except FileExistsError:
            continue
        break
    return folder
