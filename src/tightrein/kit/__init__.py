"""What the ready apps share, and a project that was copied from one goes on using."""

from .config import AModel, AppConfig, Language, Read, Section, Written, sample
from .progress import progress

__all__ = ["AModel", "AppConfig", "Language", "Read", "Section", "Written", "progress", "sample"]
