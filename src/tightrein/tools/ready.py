"""Tools that come with the library."""

from .declare import tool


@tool(effect="read", ends="handed_off")
def hand_off(reason: str) -> str:
    """Pass the task to a person when you do not know the answer or cannot do it. Say why."""
    return reason
