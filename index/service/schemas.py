"""The bodies of requests and answers, which also make the OpenAPI description."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from index.config import MOST_NEIGHBOURS

MOST_CHOICES = 256
TokenId = Annotated[StrictInt, Field(ge=0)]
Stop = Annotated[str, Field(max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=0)]
TopCount = Annotated[int, Field(ge=0, le=20)]


class Body(BaseModel):
    # A length limit also makes pydantic refuse lone surrogates, which no tokenizer takes.
    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, str_max_length=1 << 31, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _null_is_default(cls, given: Any) -> Any:
        return {name: v for name, v in given.items() if v is not None} if isinstance(given, dict) else given


class StoreRequest(Body):
    model: str | None = None
    """The name of a store. It may be left out when only one is served."""
    k: int | None = Field(None, ge=1, le=MOST_NEIGHBOURS)
    """Neighbours per token. Any but the server's selects the plain kNN-LM formula."""
    knn_temperature: float | None = Field(None, ge=1e-6, le=1e12)
    """T of the plain kNN-LM formula."""
    knn_weight: float | None = Field(None, ge=0, le=1)
    """λ of the plain kNN-LM formula. 0 is the model alone."""


class StreamOptions(Body):
    include_usage: bool = False


class GenerationRequest(StoreRequest):
    max_tokens: Count | None = None
    temperature: float = Field(0, ge=0, le=2)
    """Of sampling. The default, 0, takes the likeliest token."""
    top_p: float = Field(1, ge=0, le=1)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[Count, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    """Ignored."""


class CompletionRequest(GenerationRequest):
    prompt: str | list[TokenId] | list[str] | list[list[TokenId]] = Field(examples=["The river"])
    """Text or token ids, or a list of either. For an encoder-decoder, the source."""
    logprobs: TopCount | None = None
    echo: bool = False
    best_of: Literal[1] = 1


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    model_config = ConfigDict(extra="ignore")  # clients send back whole answers
    role: str
    content: str | list[TextPart] = ""


class ChatRequest(GenerationRequest):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0


class ScoreRequest(StoreRequest):
    text: str | list[TokenId] = Field(examples=["The river carries the stone."])
    """Text or token ids. For an encoder-decoder, the target."""
    source: str | None = None
    """An encoder-decoder's source."""


class NeighborsRequest(ScoreRequest):
    limit: int | None = Field(None, ge=1, le=MOST_NEIGHBOURS)
    """How many neighbours to return. Default: k if that is given, else 10."""
    order: Literal["distance", "share"] = "distance"
    next_token: TokenId | None = None
    """A token to list among the candidates, however unlikely."""


class Answer(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class ScoredToken(Answer):
    token: str
    token_id: int
    base_log_prob: float | None = None
    """Null for a text's first token, which nothing predicts."""
    knn_log_prob: float | None = None
    weight: float | None = None
    """The λ of this token."""


class Score(Answer):
    model: str
    tokens: list[ScoredToken]
    base_perplexity: float | None
    knn_perplexity: float | None


class Neighbor(Answer):
    row: int
    distance: float
    share: float
    """Its part of the neighbours' distribution."""
    token: str
    token_id: int
    document: str | None = None
    """Null, like the text around the token, for rows that were imported."""
    before: str | None = None
    after: str | None = None


class Candidate(Answer):
    """A next token's probability under the model, under the neighbours alone, and mixed."""

    token: str
    token_id: int
    base: float
    retrieved: float
    knn: float


class Neighbors(Answer):
    model: str
    weight: float
    candidates: list[Candidate]
    neighbors: list[Neighbor]


class ErrorDetail(Answer):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(Answer):
    error: ErrorDetail
