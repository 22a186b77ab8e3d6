"""Server-sent events, for every wire."""

from collections.abc import Callable

from .wire import StreamFailed


class Events:
    """Takes a body in pieces of any size, and hands on the data of each event."""

    def __init__(self, on_data: Callable[[bytes], None]) -> None:
        self._on_data = on_data
        self._rest: list[bytes] = []  # of a line that has not ended
        self._data = b""
        self._failed = False

    def feed(self, piece: bytes) -> None:
        if b"\n" not in piece:
            self._rest.append(piece)
            return
        if self._rest:
            piece, self._rest = b"".join([*self._rest, piece]), []
        lines = piece.split(b"\n")
        if rest := lines.pop():
            self._rest.append(rest)
        data, on_data = self._data, self._on_data
        for line in lines:
            if not line or line == b"\r":
                if data:
                    if self._failed:
                        raise StreamFailed(data)
                    on_data(data)
                    data = b""
            elif line[:5] == b"data:":
                data = data + b"\n" + line[5:].strip() if data else line[5:].strip()
            elif line[:6] == b"event:":
                self._failed = line[6:].strip() == b"error"
            elif line[:6] == b"error:":  # llama-server's own field
                raise StreamFailed(line[6:])
        self._data = data

    def close(self) -> None:
        """Some servers leave the last event unterminated."""
        self.feed(b"\n\n")
