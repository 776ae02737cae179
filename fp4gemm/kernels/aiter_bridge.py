"""The one module that imports aiter."""


def why_aiter_is_missing() -> str | None:
    return "aiter is not installed"
