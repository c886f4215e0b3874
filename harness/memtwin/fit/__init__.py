"""Whether a job fits, what would help, and the search for a layout."""
