"""The files of a local folder, or of one revision of a hub repository."""

from contextlib import suppress
from functools import cache
from http import HTTPStatus
from pathlib import Path

from launcher.errors import UsageError, first_line


class Repository:
    def __init__(self, name: str, key: str, first_file: str) -> None:
        """`key` is the config's for `name`. On the hub, `first_file` is fetched to fix the revision."""
        self.name, self.key = name, key
        self.folder = Path(name).expanduser()
        self.is_local = self.folder.is_dir()
        if not self.is_local:
            self.folder = _snapshot(name, first_file)

    def file(self, name: str) -> Path | None:
        """Downloaded if need be. None only if there is no such file, and never for want of a network."""
        path = self.folder / name
        if not self.is_known(name):
            self._download(name)
        return path if path.exists() else None

    def is_known(self, name: str) -> bool:
        """Whether `file` can answer without the network."""
        return self.is_local or (self.folder / name).exists() or self._is_known_to_lack(name)

    def _is_known_to_lack(self, name: str) -> bool:
        """From an earlier answer of the hub, or from the list of files that `hf download` keeps."""
        import huggingface_hub as hub

        revision = self.folder.name
        if hub.try_to_load_from_cache(self.name, name, revision=revision) is hub._CACHED_NO_EXIST:
            return True
        with suppress(hub.errors.CachedRepoTreeNotFoundError):
            return name not in {file.path for file in hub.get_cached_repo_tree(self.name, revision=revision)}
        return False

    def _download(self, name: str) -> None:
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download(self.name, name, revision=self.folder.name)
        except Exception as error:  # the hub's, its HTTP client's, or the disk's
            if _is_not_found(error) or _is_not_found(error.__cause__):  # a mirror's answer comes wrapped
                return
            raise UsageError(
                f"Cannot fetch {name} of {self.name}, or learn that there is none "
                f"({first_line(error.__cause__ or error)[:200]}). Try again with the hub in reach, "
                f"or make do with the files that are here by {self.key}={self.folder}"
            ) from None


def _is_not_found(error: BaseException | None) -> bool:
    from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError

    if isinstance(error, RepositoryNotFoundError | RevisionNotFoundError):
        return False
    return isinstance(error, HfHubHTTPError) and error.response.status_code == HTTPStatus.NOT_FOUND


@cache
def _snapshot(name: str, first_file: str) -> Path:
    from huggingface_hub import hf_hub_download

    if name.startswith(("/", ".", "~")) or Path(name).exists():
        raise FileNotFoundError("there is no such folder")
    return Path(hf_hub_download(name, first_file)).parent
