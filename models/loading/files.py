"""A checkpoint's files, from a folder or from the Hugging Face hub."""

from __future__ import annotations

import itertools
import json
import os
import warnings
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import errors as hub_errors

from ..errors import CheckpointError, first_line
from ..settings import Settings
from .other_formats import ADAPTER_CONFIG, ADAPTER_FILES, GGUF, recognise

_LFS_POINTER = b"version https://git-lfs"
_MOST_LISTED = 2000  # a mistaken folder may be a whole home directory


@dataclass(frozen=True)
class Origin:
    """Where a model was loaded from. All are equal, since it has no bearing on what the model computes."""

    name: str | None = field(default=None, compare=False)
    revision: str | None = field(default=None, compare=False)


class Files:
    """Finds a checkpoint's files by name, and downloads each when it is first asked for."""

    def __init__(
        self, name_or_folder: str | os.PathLike[str], revision: str | None = None, what: str = "model"
    ) -> None:
        self.name = os.fspath(name_or_folder)
        self._folder = Path(os.path.expanduser(self.name))
        self._revision = revision
        # After either of these the hub is asked no more. So a model loads only if its weights are here
        # already, and a download never goes on without a file that the checkpoint may have.
        self._unreachable = False
        self._hub_failure: str | None = None
        if not self.name.strip():
            raise CheckpointError(
                f"The {what}'s name is empty: give a folder or a name on the Hugging Face hub."
            )
        if os.path.isfile(self._folder):
            if _read(self._folder, 4) == b"GGUF":  # Ollama's files have no suffix
                raise GGUF.refusal(self.name, "see its first bytes")
            if found := recognise([self._folder.name]):
                raise found[0].refusal(self.name, "see its name")
            raise CheckpointError(f"{self.name} is a file: give the folder that holds config.json instead.")
        self._on_hub = not os.path.isdir(self._folder)
        if not self._on_hub:
            if revision is not None:
                raise CheckpointError(f"{self.name} is a folder, so it has no revision {revision!r}.")
            return
        if not isinstance(name_or_folder, str) or self.name.startswith((".", "/", "~")):
            raise CheckpointError(f"The folder {self.name} does not exist.")
        config = self._download("config.json")
        if config is None:
            config = self._download(ADAPTER_CONFIG, is_local=self._unreachable or bool(self._hub_failure))
        if config is None:
            self.refuse_other_formats()
            raise self.missing("config.json", " on the Hugging Face hub, and is not a folder: check the name")
        # The hub's cache names this folder for its commit. Pinning it keeps all files of one version.
        self._folder, self._revision = config.parent, config.parent.name

    @property
    def origin(self) -> Origin:
        """Finds the same files again, from any working directory."""
        return Origin(self.name, self._revision) if self._on_hub else Origin(str(self._folder.absolute()))

    def find(self, file: str, *, required: bool = False) -> Path | None:
        """The file's path, or None if the checkpoint has no such file."""
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise CheckpointError(f"{self.name} refers to {file}, which lies outside the checkpoint.")
        path: Path | None = self._folder / file
        if not self.has_locally(file):
            path = self._download(file) if self._on_hub and self._may_be_on_hub(file, required) else None
        if path is not None and _read(path, 64).removeprefix(b"\xef\xbb\xbf").startswith(_LFS_POINTER):
            raise CheckpointError(
                f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder."
            )
        return path

    def require(self, file: str) -> Path:
        path = self.find(file, required=True)
        if path is None:
            raise self.missing(file)
        return path

    def missing(self, file: str, cure: str = "") -> CheckpointError:
        if self._hub_failure:
            return CheckpointError(f"{self.name} {self._hub_failure}.")
        if self._unreachable:
            return CheckpointError(
                f"{file} of {self.name} is not on this computer, and the Hugging Face hub cannot be "
                "reached: go online (and unset HF_HUB_OFFLINE), or give a folder."
            )
        return CheckpointError(f"{self.name} has no {file}{cure}.")

    def config(self) -> Settings:
        """config.json, once it is sure to describe the whole of a Hugging Face checkpoint."""
        settings = self.settings("config.json")
        if "model_type" not in settings:
            weights = [path for path in self.paths() if fnmatchcase(f"/{path}", "*/model*.safetensors")]
            if not weights:
                self.refuse_other_formats()
            elif all("/" in path for path in weights):
                raise CheckpointError(
                    f"{self.name} is no checkpoint, but holds {weights[0]}: give that file's folder instead."
                )
            self.require("config.json")
        return settings

    def has_locally(self, file: str) -> bool:
        return os.path.isfile(self._folder / file)

    def refuse_other_formats(self) -> None:
        """For a checkpoint that lacks a file: raises if that is because it has another format."""
        if found := recognise({*self.paths()} - {*ADAPTER_FILES}):
            raise found[0].refusal(self.name, f"see {found[1]}")

    def paths(self) -> list[str]:
        """Some of what the checkpoint holds, to explain an error by. Empty if the hub does not say."""
        if not self._on_hub:
            levels = (self._folder.glob(pattern) for pattern in ("*", "*/*", "*/*/*"))
            found = itertools.islice(itertools.chain(*levels), _MOST_LISTED)
            return sorted(path.relative_to(self._folder).as_posix() for path in found)
        if self._unreachable or self._hub_failure:
            return []
        try:
            return huggingface_hub.list_repo_files(self.name, revision=self._revision)
        except Exception:  # a mirror may serve files and no lists
            return []

    def warn_of_hub_failure(self) -> None:
        if self._hub_failure:
            message = f"Using only the files on this computer, since {self.name} {self._hub_failure}."
            warnings.warn(message, stacklevel=3)

    def text(self, file: str) -> str | None:
        path = self.find(file)
        if path is None:
            return None
        data = _read(path)
        try:  # detect_encoding knows the byte-order marks that Windows editors write
            return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise CheckpointError(f"{path} is not UTF-8 text (see byte {error.start}).") from None

    def settings(self, file: str) -> Settings:
        """A JSON file's contents. A file that is absent reads as empty."""
        text = self.text(file)
        try:
            values = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{self.find(file)} is not valid JSON ({first_line(error)}).") from None
        if not isinstance(values, dict):
            raise CheckpointError(f"{self.find(file)} must hold a JSON object.")
        return Settings(values, file)

    def _may_be_on_hub(self, file: str, required: bool) -> bool:
        cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self._revision)
        if self._unreachable or self._hub_failure or not (cached is None or isinstance(cached, str)):
            return False
        if required or not any(self._folder.glob("*.safetensors")):
            return True
        # The model is here, so one question will do. A download would go on trying for half a minute.
        try:
            url = huggingface_hub.hf_hub_url(self.name, file, revision=self._revision)
            huggingface_hub.get_hf_file_metadata(url, timeout=huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
        except hub_errors.EntryNotFoundError:
            pass  # the download records the absence, so that no later load asks
        except Exception as error:
            self._record_answer(file, error)
            return False
        return True

    def _record_answer(self, file: str, error: BaseException | None) -> None:
        response = getattr(error, "response", None)
        if response is None:
            self._unreachable = True
        elif response.status_code != 404:  # which is a mirror's way of saying that there is no such file
            self._hub_failure = f"could not be downloaded: the hub answered {response.status_code} for {file}"

    def _download(self, file: str, is_local: bool = False) -> Path | None:
        try:
            return Path(
                huggingface_hub.hf_hub_download(
                    self.name, file, revision=self._revision, local_files_only=is_local
                )
            )
        except hub_errors.LocalEntryNotFoundError as error:
            self._record_answer(file, error.__cause__)
            return None
        except hub_errors.EntryNotFoundError:
            return None
        except hub_errors.GatedRepoError:
            problem = (
                f"is gated: accept its terms at https://huggingface.co/{self.name}, "
                "then run `hf auth login` or set HF_TOKEN"
            )
        except hub_errors.RepositoryNotFoundError:
            problem = (
                "is neither a folder nor a model on the Hugging Face hub: "
                "check the name, or set HF_TOKEN if the model is private"
            )
        except hub_errors.HFValidationError:
            problem = "is neither a folder nor a hub name of the form owner/model"
        except hub_errors.RevisionNotFoundError:
            problem = f"has no revision {self._revision!r}"
        except Exception as error:  # each release of the hub's client lets another HTTP library's errors out
            problem = f"could not be downloaded ({first_line(error)})"
        self._hub_failure = problem
        return None


def _read(path: Path, count: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read ({error.strerror}).") from None
