"""Route tables: their rows, text, files, checks, differences and editing."""
