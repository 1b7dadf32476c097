"""What the operator chooses."""

import ipaddress
import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ByteSize, Field, PositiveFloat, PositiveInt, model_validator

from vcore.files import user_path
from vcore.options import Options

_Path = Annotated[Path, AfterValidator(lambda path: user_path(path).absolute())]


def _usual_data() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "vcore/serve")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Settings(Options):
    """`models` are `SOURCE` or `NAME=SOURCE`. `values` holds keywords of `vcore.load`, and defaults for requests."""

    models: tuple[str, ...] = ()
    values: dict[str, Any] = {}
    num_gpus: PositiveInt | None = None
    loras: _Path | None = None
    preview_decoder: _Path | None = None

    data: _Path = Field(default_factory=_usual_data)
    database: str | None = None
    storage: str | None = None
    worker_timeout: float = Field(30, ge=1)

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    api_key: str | None = None
    worker: bool = True

    max_upload: ByteSize = ByteSize(100 << 20)
    max_pixels: PositiveInt = 2**28
    max_queue: PositiveInt = 1000
    max_disk: ByteSize = ByteSize(100 << 30)
    expire_hours: PositiveFloat | None = None

    @model_validator(mode="after")
    def _safe(self) -> Self:
        if self.api_key is None and not is_loopback(self.host):
            raise ValueError(f"other machines can reach {self.host}, so set VCORE_API_KEY or give --api-key")
        if (key := self.api_key) is not None and not (len(key) >= 8 and all("!" <= sign <= "~" for sign in key)):
            raise ValueError("an API key has 8 or more ASCII characters, and no spaces")
        if self.database and not self.database.startswith(("postgresql://", "postgres://")):
            raise ValueError("--database is a URL such as postgresql://USER@HOST/NAME. Without it, SQLite is used")
        if self.database and not self.storage:
            raise ValueError("--database needs --storage: a folder or URL that the server and all workers share")
        if self.loras and not self.loras.is_dir():
            raise ValueError(f"--loras names a folder, and {self.loras} is not one")
        return self

    @classmethod
    def of(cls, **given: Any) -> Self:
        """From a command's flags, where None is one that was left out."""
        return cls.parse({name: value for name, value in given.items() if value is not None}, "settings")
