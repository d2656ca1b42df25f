"""What defines a run: the options given, the recorded settings, its streams and its folder."""
