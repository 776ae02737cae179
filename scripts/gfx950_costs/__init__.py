"""The fit of gfx950's cost model, and the layers on which its rule is scored."""
