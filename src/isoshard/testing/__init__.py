"""Multi-rank tests on any machine."""
