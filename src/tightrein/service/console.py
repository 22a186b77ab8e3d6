"""The web console: its files, and the read-only routes that only it needs."""

from fastapi import APIRouter

router = APIRouter(include_in_schema=False)
