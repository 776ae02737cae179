"""The threads, registers and shared memory that a config needs. Plain arithmetic, which routing uses too."""
