"""The one exception that is the user's to fix."""


class UserError(Exception):
    """Bad input or a bad environment. The message gives the cause, then the remedy."""


def require_positive(options: object, *names: str) -> None:
    """Refuse options that are given and not above zero."""
    for name in names:
        value = getattr(options, name)
        if value is not None and not value > 0:
            raise UserError(f"--{name.replace('_', '-')} is {value}. Give a number above zero.")
