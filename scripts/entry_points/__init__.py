"""Times CANN's entry points against the native calls that do the same work."""
