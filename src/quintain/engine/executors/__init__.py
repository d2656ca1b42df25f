"""Where tasks run: in this process, on threads, or on Ray."""
