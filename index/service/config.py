"""Options of the service. Each is declared once; tyro makes the flags."""

from dataclasses import dataclass, field

from tyro.conf import Positional

from datastore.config import Location
from datastore.errors import UserError, require_positive
from index.config import parse_bytes
from index.lm.config import MixOptions, StoredModelOptions

TOKEN_VARIABLE = "KNN_LM_TOKEN"


@dataclass(frozen=True, kw_only=True)
class ServeOptions(StoredModelOptions, MixOptions):
    """Serve a store, or a folder of stores, over HTTP: an OpenAI-compatible API and a page."""

    store: Positional[Location]
    """A store, or a folder whose subfolders are stores."""
    model: Location | None = None
    """Where a store's model is now, if it has moved. In a folder, also the model of new stores."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a token."""
    port: int = 8000
    """0 takes any free port."""
    token: str | None = field(default=None, repr=False)
    """The bearer token that requests must carry. Default: $KNN_LM_TOKEN, which other users cannot see."""
    allow_host: tuple[str, ...] = ()
    """More names that the server may be called by, such as a proxy's."""
    allow_model: tuple[str, ...] = ()
    """More models that uploads may build new stores with."""
    read_only: bool = False
    """Refuse uploads."""
    max_batch: int = 32
    """Completions generated at once."""
    max_queue: int = 128
    """Requests held at once, running or waiting, and likewise jobs. One more is answered 429."""
    max_request_tokens: int = 65536
    """Tokens that one request may have read and generated. More is answered 413."""
    max_request_size: str = "2M"
    """The size of a request's body. More is answered 413."""
    max_upload_size: str = "256M"
    """The size of a job's files together. More is answered 413."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_batch", "max_queue", "max_request_tokens")
        parse_bytes(self.max_request_size)
        parse_bytes(self.max_upload_size)
        if not 0 <= self.port < 1 << 16:
            raise UserError(f"--port is {self.port}. Give a number from 0 to 65535.")
