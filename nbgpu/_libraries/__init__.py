"""All that nbgpu knows of other libraries: one file for each, named as the library's top-level package.

The core never imports these files. It keeps tables, and a file adds its library's rows as it is loaded. That
happens only in a process that uses the library (see `_util/libraries.py`). So to teach nbgpu a library, add
a file here, and nothing else:

    # _libraries/spacy.py
    @traits.CACHES.register("spacy", "Tokenizer")
    def _is_cache(tokenizer: object, name: str) -> bool:
        return name == "_seen"

    to add                                use                       which is in                   as in
    a cache in its objects                traits.CACHES             _objects/traits.py            accelerate
    a reducer, to pickle its objects      @reduces                  _transfer/pickling/pickler.py pydantic
    objects that never change, or a       KINDS                     _objects/kinds.py             pandas
      quick way to read their state
    a writer, which stays in the          traits.WRITERS            _objects/traits.py            h5py
      notebook during a whole loop
    settings that workers must share      @register, on an Adapter  _environment/settings         sklearn
    a change to the library in a worker   @in_worker                _util/libraries.py            tqdm
    its look in a table of results        traits.DESCRIPTIONS       _objects/traits.py            PIL

Rows name a class by its package and its name, so a file need not import its library. Read a private name
plainly or with `libraries.private`, and never with a default: a version that has renamed it must raise.

NumPy and torch are nbgpu's own dependencies, so the core uses their public names too.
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
