"""Which worker runs which item: events in, instructions out. No sockets, clocks or torch."""
