"""The definitions in plain torch, for any device."""
