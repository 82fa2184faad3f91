"""Times today's architectures, accelerated and on their peers, by turns in one process."""
