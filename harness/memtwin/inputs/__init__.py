"""Users' files as text, YAML and JSON, with their limits. Nothing here knows of a system."""
