"""Compares the twin with a probe on one job or on many, and summarizes the errors."""
