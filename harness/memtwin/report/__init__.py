"""Shows profiles and validation runs: in the terminal, and as JSON, CSV and Markdown files."""
