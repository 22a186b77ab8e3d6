"""What an MCP tool returned, as a tool result."""

import base64
from typing import TYPE_CHECKING

from ..images import image
from ..jsontext import to_text
from ..messages import Image

if TYPE_CHECKING:
    from mcp.types import CallToolResult, ContentBlock


def content_of(result: "CallToolResult") -> tuple[str, list[Image]]:
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    if not texts and result.structured_content is not None:  # with text, it would say the same twice
        texts = [to_text(result.structured_content)]
    return "\n".join(texts), [part for part in parts if isinstance(part, Image)]


def _part(block: "ContentBlock") -> str | Image:
    if block.type == "text":
        return block.text
    if block.type == "image":
        return _picture(block.data)
    if block.type == "resource_link":
        return f"[A link to {block.name}: {block.uri}]"
    if block.type == "resource":
        resource = block.resource
        if hasattr(resource, "text"):
            return f"[{resource.uri}]\n{resource.text}"
        if (resource.mime_type or "").startswith("image/"):
            return _picture(resource.blob)
        return f"[The binary resource {resource.uri} is left out.]"
    return f"[Content of the type {block.type} is left out.]"


def _picture(data: str) -> str | Image:
    try:
        return image(base64.b64decode(data))
    except ValueError as error:  # the call itself succeeded, so this must not fail it
        return f"[An image is left out. {error}]"
