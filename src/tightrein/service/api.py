"""The HTTP application."""

from fastapi import FastAPI

from .host import Host


def build(host: Host) -> FastAPI:
    return FastAPI()
