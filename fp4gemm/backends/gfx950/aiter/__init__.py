"""The routes that call aiter. aiter checks almost nothing, so they decline whatever it could get wrong."""
