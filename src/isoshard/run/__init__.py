"""A run and its folder: settings, logs, saves and recovery."""
