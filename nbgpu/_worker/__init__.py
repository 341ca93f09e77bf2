"""What runs inside a worker process: its message loop, its item loop and its IPython kernel."""
