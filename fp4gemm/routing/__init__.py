"""From a problem to a route and its config. Nothing here needs a GPU or imports Triton."""
