"""The routes that take a body, each with the form of its request and of its reply."""

from typing import NamedTuple

from offload.serving.apis.completions import Completion
from offload.serving.protocol import Body, ChatBody, TextBody
from offload.serving.reply import Reply


class Endpoint(NamedTuple):
    """How the requests of one route are read and answered."""

    body: type[Body]
    reply: type[Reply]


ENDPOINTS = {
    "/v1/chat/completions": Endpoint(ChatBody, Completion),
    "/v1/completions": Endpoint(TextBody, Completion),
}
