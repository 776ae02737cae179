"""The H100's and H200's routes. Start at routes.py."""
