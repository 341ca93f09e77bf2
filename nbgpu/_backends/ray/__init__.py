"""Workers on a Ray cluster. Each is an ordinary local worker, which an actor hosts on its node."""
