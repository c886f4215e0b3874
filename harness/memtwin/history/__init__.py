"""Stored runs, and what reads them: the gate, calibration and trends."""
