"""What nbgpu knows of other libraries: one file for each, named as the library's top-level package.

The core never imports these files; only the features `_loops` and `_search` may. The core keeps tables, and a
file adds its library's rows as it is loaded. That happens only in a process that uses the library (see
`_util/libraries.py`). So to teach nbgpu a library, add a file here, and nothing else. For a made-up one:

    # _libraries/foolib.py
    @traits.CACHES.register("foolib", "Encoder")
    def _is_cache(encoder: object, name: str) -> bool:
        return name == "_memo"

    @reduces("foolib", "Handle")
    def _reduce_handle(pickler: object, handle: Any) -> Any:
        return type(handle), (handle.path,)

    to add                                  use                       which is in                   as in
    a reducer, to pickle its objects        @reduces                  _transfer/pickling/pickler.py beartype
    a cache, which is then no reason for    traits.CACHES             _objects/traits.py            torch
      a warning or for a plain loop
    the same, and no reason for a worker    KINDS, with a reader      _objects/kinds.py             pandas
      to unpickle the object again            that leaves it out
    an attribute that every use overwrites  traits.SCRATCH            _objects/traits.py            accelerate
    a quicker way than by its pickle to     traits.OPAQUE_STATE       _objects/traits.py            tokenizers
      tell that an object has changed
    an estimator whose `fit` starts anew    traits.REFITS             _objects/traits.py            xgboost
    objects that never change               KINDS, with Kind.INERT    _objects/kinds.py             pyarrow
    a writer, which stays in the notebook   traits.WRITERS            _objects/traits.py            h5py
      during a whole loop
    a function that opens a file in C       opens_in_c                _files/in_c.py                cv2
    code that uses a cache on disk          OWNERS                    _files/library_files.py       numba
    settings that workers must share        @register on an Adapter   _environment/settings         sklearn
    a change to the library in a worker     @in_worker                _util/libraries.py            tqdm
    a pool of threads of its own            THREAD_POOLS              _util/libraries.py            numexpr
    its look in a table of results          traits.DESCRIPTIONS       _objects/traits.py            PIL

`_objects/traits.py` has further tables. A reducer also changes the keys of stored checkpoints, unless it
names its purposes (see `pickler.py`).

Rows name a class by its package and its name, so a file need not import its library. Read a private name
plainly or with `libraries.private`, so that a version which has renamed it raises. Give it a default only
where the result is right without it.

Two kinds of knowledge lie elsewhere. NumPy and torch are nbgpu's own dependencies, so the core uses their
public names. And what a loop's pass may do to a torch module or to an estimator is in `_loops/record`.
"""

import pkgutil

from nbgpu._util import libraries

# The further packages that some libraries install, each with its library's file.
_OTHER_PACKAGES = {
    "jaxlib": "jax",
    "lightning_fabric": "lightning",
    "lightning_utilities": "lightning",
    "pylab": "matplotlib",
    "pytorch_lightning": "lightning",
}


def install() -> None:
    """Tell the core which libraries have a file here. None is loaded yet."""
    files = {each.name: each.name for each in pkgutil.iter_modules(__path__)} | _OTHER_PACKAGES
    libraries.offer({package: f"{__name__}.{file}" for package, file in files.items()})
