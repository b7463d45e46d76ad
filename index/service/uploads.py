"""From an upload to a job, with the checks that keep a request from naming a path or a model."""

import re
import shutil
import time
import uuid
from pathlib import Path
from typing import Literal

from fastapi import UploadFile
from pydantic import Field

from datastore.corpus.config import CorpusOptions
from index.config import NAME, NAME_REMEDY
from index.lm.scoring import PAIR_FIELDS, with_stored_fields
from index.service.errors import Refusal
from index.service.job import Job
from index.service.schemas import Body
from index.service.stores import Stores


class Upload(Body):
    files: list[UploadFile] = Field(min_length=1)
    store: str | None = None
    """A served store to append to, or the name of a new one. Default: the only store."""
    model: str | None = None
    """The model of a new store: one of those in /v1/models. Default: the first."""
    text_field: str | None = None
    source_field: str | None = None
    target_field: str | None = None
    source_prefix: str | None = None
    messages_field: str | None = None
    split: Literal["line", "paragraph"] | None = None


def plan_job(upload: Upload, stores: Stores) -> Job:
    name = upload.store or stores.find(None).name
    options = upload.model_dump(exclude={"files", "store", "model"}, exclude_none=True)
    reading = CorpusOptions(**options)  # refuses ones that contradict each other
    if upload.model is not None and upload.model not in stores.models:
        message = f"That model is not allowed. Give one of: {', '.join(stores.models)}."
        raise Refusal(403, message, "model_not_allowed", "model")
    served = stores.served.get(name)
    if not served:
        _check_new_name(name, stores)
    elif upload.model and stores.models[upload.model] is not served.loaded:
        raise Refusal(409, f"{name} holds keys from another model. Leave out model, or name a new store.")
    if served:
        reading = with_stored_fields(reading, served.augmented.store)
        options |= {field: value for field in PAIR_FIELDS if (value := getattr(reading, field))}
    loaded = served.loaded if served else stores.models[upload.model or next(iter(stores.models))]
    files = [_file_name(file) for file in upload.files]
    if len({file.casefold() for file in files}) < len(files):
        raise Refusal(400, "Two files have the same name, which would cite both. Rename one.", param="files")
    return Job(
        id=f"job-{uuid.uuid4().hex}",
        created=time.time(),
        store=name,
        append=served is not None,
        model=loaded.name,
        files=files,
        options=options,
    )


def save_files(upload: Upload, job: Job, folder: Path) -> None:
    folder.mkdir(parents=True)
    for name, file in zip(job.files, upload.files, strict=True):
        with (folder / name).open("wb") as out:
            shutil.copyfileobj(file.file, out)


def _check_new_name(name: str, stores: Stores) -> None:
    if not re.fullmatch(NAME, name):
        raise Refusal(400, f"{name!r:.110} cannot name a store. {NAME_REMEDY}", param="store")
    if stores.is_single:
        remedy = f"Append to {stores.find(None).name}, or serve a folder of stores to build new ones."
        raise Refusal(400, f"This server has one store. {remedy}", param="store")
    if stores.root.exists(name):
        raise Refusal(409, f"The name {name} is taken by something that is not served. Give another.")


def _file_name(file: UploadFile) -> str:
    """The last part of the name that the client gave, with nothing that a path or URL would read."""
    last = re.split(r"[/\\]", file.filename or "")[-1]
    name = "".join(letter if letter.isprintable() and letter != ":" else "_" for letter in last)
    if not name.strip(".") or len(name.encode()) > 255:
        raise Refusal(400, "A file has no usable name. Give each one of up to 255 bytes.", param="files")
    return name
