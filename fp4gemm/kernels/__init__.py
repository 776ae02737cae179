"""Device code and its launchers. Each backend is imported only when one of its routes is first taken."""
