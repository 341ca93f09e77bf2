"""What belongs to an item beside its value: its metrics, its text, its attempts and its folder."""
