"""The what-if page of `memtwin explore`: its controls, its answers and its server."""
