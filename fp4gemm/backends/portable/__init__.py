"""The routes of a GPU that has none of its own."""
