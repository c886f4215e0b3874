"""Holds the twin against a probe: compare one job, validate many, summarize the errors."""
