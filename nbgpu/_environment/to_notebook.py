"""How the code in this package reaches the notebook. A worker fills these in as it starts."""

import logging
from collections.abc import Callable
from typing import Any

warn: Callable[[str], None]
"""Give the running call a warning. The notebook shows each text once."""

log: Callable[[logging.LogRecord, list[str]], bool]
"""Send a record to the handlers of the notebook's loggers of these names. Says whether it could."""

mark: Callable[[int], None]
"""Put a mark into the running item's output."""

publish: Callable[[str, dict[str, Any]], None]
"""Put a message of this kind and content into the running item's output, as a display does."""

ask: Callable[[Any], Any]
"""Put a question for the running item, and wait for the notebook's answer."""
