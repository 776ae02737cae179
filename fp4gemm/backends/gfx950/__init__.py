"""The MI355X's routes. Start at routes.py."""
