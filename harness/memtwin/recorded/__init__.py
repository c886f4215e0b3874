"""Importers: figures from a run that happened elsewhere, as `recorded` evidence."""
