"""`Embeddings`: a model that turns text into vectors, and the ceiling on what it may spend."""

from ..errors import ConfigError
from ..gate.budget import Budget
from ..models.model import Model
from ..models.providers import LOCAL
from ..money import Money, Usage


class Embeddings:
    """`Embeddings("openai:text-embedding-3-small")`, or `Embeddings("local:HUB_NAME_OR_FOLDER")` for an ONNX model.

    Args:
        model: A name, or a `Model` with its `base_url`, `api_key` and `price`.
        budget: The `cost` and `tokens` that this object may spend at a provider: by default $1 and 1,000,000 tokens.
        floor: How alike a passage must be to a query to be found by meaning alone, from 0 (unrelated) to 1 (the same).
    """

    def __init__(self, model: Model | str, *, budget: Budget | None = None, floor: float = 0.35) -> None:
        from .encoders import Hosted, Local

        if not isinstance(budget, Budget | None) or not (isinstance(floor, int | float) and 0 <= floor <= 1):
            raise ConfigError(f"Embeddings takes a Budget and a floor from 0 to 1, not {budget!r} and {floor!r}.")
        self.model, self.floor = model if isinstance(model, Model) else Model(model), floor
        local = self.model.provider is LOCAL
        self.encoder: Local | Hosted = Local(self.model.id) if local else Hosted(self.model, budget or Budget())

    @property
    def usage(self) -> Usage:
        """The tokens and requests sent to a provider so far."""
        return self.encoder.usage

    @property
    def cost(self) -> Money | None:
        """What has been spent so far, or None where the price is unknown."""
        return self.encoder.price.of(self.usage) if self.encoder.price else None

    def __repr__(self) -> str:
        return f"Embeddings({self.model.name!r})"
