"""Where a checkpoint's files come from: a folder, or one commit of a repository on the Hugging Face Hub."""

import os
from pathlib import Path
from typing import Any

HUB_OPTIONS = ("revision", "subfolder", "token", "cache_dir", "local_files_only", "force_download")


class Folder:
    def __init__(self, name: str, subfolder: str | None) -> None:
        self.name = name
        self._path = Path(name).expanduser() / (subfolder or "")

    def find(self, file: str) -> Path | None:
        path = self._path / file
        return path if path.is_file() else None

    def list_files(self) -> list[str]:
        if self._path.is_file():
            return [self._path.name]
        return sorted(path.name for path in self._path.glob("*") if path.is_file())

    def missing(self, file: str) -> OSError:
        return FileNotFoundError(f"{self.name} has no {file}")

    def origin(self) -> dict[str, Any]:
        return {"source": str(self._path.absolute())}


class Repository:
    """The first file that is fetched fixes the commit, so a push during a load cannot mix two models."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self.name = name
        self._options = dict(options)
        self._paths: dict[str, Path | None] = {}
        self._snapshot: Path | None = None
        self._outage: BaseException | None = None

    def find(self, file: str) -> Path | None:
        if file not in self._paths:
            self._paths[file] = self._fetch(file)
        return self._paths[file]

    def list_files(self) -> list[str]:
        from huggingface_hub import constants, list_repo_files

        if self._options.get("local_files_only") or constants.HF_HUB_OFFLINE:
            return [] if self._snapshot is None else Folder(str(self._snapshot), None).list_files()
        paths = list_repo_files(self.name, revision=self._options.get("revision"), token=self._options.get("token"))
        subfolder = Path(self._options.get("subfolder") or "")
        return sorted(Path(path).name for path in paths if Path(path).parent == subfolder)

    def missing(self, file: str) -> OSError:
        if self._outage is not None:
            return ConnectionError(f"cannot reach the Hub, and {file} of {self.name} is not cached: {self._outage}")
        if self._options.get("local_files_only"):
            return FileNotFoundError(f"{file} of {self.name} is not in the local cache, and local_files_only is set")
        return FileNotFoundError(f"{self.name} has no {file}")

    def origin(self) -> dict[str, Any]:
        """The arguments that find the same files again. A model may be pickled with them, so the token is left out."""
        options = {name: value for name, value in self._options.items() if name not in ("token", "force_download")}
        return {"source": self.name, **options}

    def _fetch(self, file: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(hf_hub_download(self.name, file, **self._options))
        except (errors.EntryNotFoundError, ValueError) as error:
            # The client takes a 404 for a failed request unless it has the Hub's own header, which mirrors leave out.
            if isinstance(error.__cause__, errors.HfHubHTTPError) and error.__cause__.response.status_code == 404:
                return None
            if not isinstance(error, errors.EntryNotFoundError):
                raise
            # In an outage the file may exist. The rest comes from the cache alone, which has the weights only if an
            # earlier load put them there, and with them every optional file that there is.
            if isinstance(error, errors.LocalEntryNotFoundError) and not self._options.get("local_files_only"):
                self._outage = error.__cause__ or error
                self._options |= {"local_files_only": True, "force_download": False}
            return None
        if self._snapshot is None:  # the cache holds it as snapshots/COMMIT/SUBFOLDER/FILE
            self._snapshot = path.parents[len(Path(file).parts) - 1]
            depth = len(Path(self._options.get("subfolder") or "", file).parts)
            self._options["revision"] = path.parents[depth - 1].name
        return path


def open_source(source: str | os.PathLike[str], options: dict[str, Any]) -> Folder | Repository:
    name = os.fspath(source)
    if isinstance(source, os.PathLike) or name.startswith(("/", ".", "~")) or Path(name).exists():
        return Folder(name, options.get("subfolder"))
    return Repository(name, options)
