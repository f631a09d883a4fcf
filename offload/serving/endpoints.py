"""The routes that take a body, each with the form of its request and of its reply."""

from typing import NamedTuple

from offload.serving.apis.completions import Completion
from offload.serving.apis.embeddings import EmbeddingBody, Embeddings
from offload.serving.apis.messages_body import CountedMessagesBody, MessagesBody
from offload.serving.apis.messages_reply import MessagesCount, MessagesReply
from offload.serving.apis.responses_body import CountedResponsesBody, ResponsesBody
from offload.serving.apis.responses_reply import ResponsesCount, ResponsesReply
from offload.serving.apis.tokens import DetokenizeBody, Detokenized, TokenizeBody, Tokenized
from offload.serving.protocol import Body, ChatBody, TextBody
from offload.serving.reply import Reply


class Endpoint(NamedTuple):
    """How the requests of one route are read and answered."""

    body: type[Body]
    reply: type[Reply]


ENDPOINTS = {
    "/v1/chat/completions": Endpoint(ChatBody, Completion),
    "/v1/completions": Endpoint(TextBody, Completion),
    "/v1/responses": Endpoint(ResponsesBody, ResponsesReply),
    "/v1/responses/input_tokens": Endpoint(CountedResponsesBody, ResponsesCount),
    "/v1/messages": Endpoint(MessagesBody, MessagesReply),
    "/v1/messages/count_tokens": Endpoint(CountedMessagesBody, MessagesCount),
    "/v1/embeddings": Endpoint(EmbeddingBody, Embeddings),
    "/tokenize": Endpoint(TokenizeBody, Tokenized),
    "/detokenize": Endpoint(DetokenizeBody, Detokenized),
}
