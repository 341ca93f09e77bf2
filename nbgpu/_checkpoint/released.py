"""How the first release described nbgpu's own functions in keys and recipes, so its folders are reused.

It went by their private modules, and where nbgpu was a checkout also by their source.
"""

# ruff: noqa: E501
from typing import Any

# In Base64: the digest in an item's key where nbgpu was installed, and where it was a checkout.
DIGESTS = {
    "default_pool": "d01auCp1xzReHIpmrufJGVJ12Om6UOlOACTtDguGbxY= v5Z/uo6ulZE13H4sBy6HbOnI9D4RN5jb9xbiuXMinV0=",
    "device": "5bZ/FyO+YUCKxUaRa1CGd5DUR4oNWB31m1QByWN/BAw= 0mxVLxMXHaUdt6ODlXSPVRpzwjNrib3Ub8TW6FgZiJ8=",
    "imap": "c7VpNldjD4M17TSuxibFzf3csJ/XbmZPxG8aKMzBABk= awefn4FYuHz08K7TKpA2g/TmeGLcIGLwyYlhZS8/9ng=",
    "last": "S9GIKMfUgcGUsjZ8xrEYa/Y2djcamEc8A9gsSpjf8yQ= uczqE0k7j9+cbB9j2fKeXXFLNpcAYXok81TpRvtY2Zo=",
    "map": "lUWqmB7OZbAocDsy2oNhTggNigYXPs5h8rmiMUbL9J8= yd1z/7lDpfYvxC0hhcaXkszxW2x60pQklw30XtK4AjQ=",
    "setup": "LktbuZ8sfYTYYxFt9KCzArmk8k1ovDwTTq2iXgTWBGU= kdpYzt7WqRdBztPe7cCeZDQP9hGuVRDNVt16wR1qW/8=",
    "spawn": "lJ902DvzYEYWO1FvN7qTi8AH0wO1gyAP8+QCF5mcoLM= tejNCdxGwo+/N/judSkV3NbLXgrTKoNQlmWD6rCxyBI=",
    "worker": "Cw5nGZZybyCElyp+I6TopcsWenC08u5bALdD6MlABbU= A5KoIUg9BOR/+8wosihqB1EQ7Nh4KzTIus8ZSsZV14U=",
    "Status": "HbTl2URoj/yNy0peq/j1PdDS7K8gjdyHL/VSqNVM6ws= HbTl2URoj/yNy0peq/j1PdDS7K8gjdyHL/VSqNVM6ws=",
    "WorkerStatus": "tR2gJfJt+2s1u3hj3W0sXv34SYZDln0CHupZYntFDB8= tR2gJfJt+2s1u3hj3W0sXv34SYZDln0CHupZYntFDB8=",
}
# In the recipe of a checkout: the start of the SHA-256 of the source, and the description.
RECIPES = {
    "default_pool": ("3df3c05f59061463", 'default_pool(function=default_pool)'),
    "device": ("1b64f13a4bd7a970", 'device'),
    "imap": ("5d3abf317124ab5d", 'imap(function=imap(ordered=True, pool=None))'),
    "last": ("d10d25c1c0af6c26", 'last'),
    "map": ("15ed5fd257bd9676", 'map(function=map(pool=None))'),
    "setup": ("eb4ca4fa11d7aed4", 'setup(function=setup(pool=None))'),
    "spawn": ("b672ff018254f83f", "spawn(function=spawn(args=[], daemon=False, join=True, nprocs=1, start_method='spawn'))"),
    "worker": ("73146ca4d33686f5", 'worker'),
}  # fmt: skip


def own_name(definition: Any) -> str:
    """The name of a function or class that nbgpu exports. For any other, it is empty."""
    return str(definition.__qualname__) if definition.__module__ == "nbgpu" else ""
