"""What a run adds to that state: its phases, and the pipeline schedules."""
