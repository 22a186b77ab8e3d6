"""The command that gives editors the JSON Schema of a YAML file."""


def schema() -> None:
    """Print the JSON Schema of a YAML file, for an editor."""
    from ..flows.nocode.schema import published

    print(published(), end="")
