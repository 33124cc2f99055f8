"""Reading and writing records: versioned JSON, written atomically and validated on reading."""

import hashlib
import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import PositiveInt, ValidationError
from pydantic_core import to_jsonable_python

from ..utils.errors import InputError
from ..utils.filesystem import write_text
from .migrations import migrate_document
from .schema import FORMAT, Model, RunRecord, TuningRecord

M = TypeVar("M", bound=Model)


class _Header(Model):
    format: PositiveInt


def compute_digest(value: Any) -> str:
    """Return a hash of JSON data or models, independent of the order of keys."""
    text = json.dumps(value, sort_keys=True, default=to_jsonable_python)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def write_record(path: Path, record: Model) -> None:
    document = record.model_dump()
    curves = document.pop("curves", None)
    text = json.dumps(document, indent=1, allow_nan=False)
    if curves:
        # Indentation would give each of their hundreds of numbers a line.
        line = json.dumps(curves, separators=(",", ":"), allow_nan=False)
        text = text.removesuffix("\n}") + f',\n "curves": {line}\n}}'
    write_text(path, text + "\n")


def read_run(path: Path) -> RunRecord:
    return read_record(path, RunRecord)


def read_tuning(path: Path) -> TuningRecord:
    return read_record(path, TuningRecord)


def read_record(path: Path, model: type[M]) -> M:
    try:
        document = json.loads(path.read_bytes())
        if (stored_format := _Header.model_validate(document, strict=True).format) <= FORMAT:
            return model.model_validate(migrate_document(document), strict=True)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "content"
        raise _make_invalid_error(path, f"{field}: {first['msg']}") from error
    except ValueError as error:
        raise _make_invalid_error(path, f"not JSON: {error}") from error
    raise InputError(f"{path} has format {stored_format}, and this fsbench reads up to {FORMAT}: upgrade it")


def _make_invalid_error(path: Path, cause: str) -> InputError:
    return InputError(f"the record {path} is invalid ({cause}); restore it, or delete it and run again")
