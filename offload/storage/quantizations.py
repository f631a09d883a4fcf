"""The quantizations that a repository or a folder offers, with their headers fetched together."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool

from offload.base.errors import CheckpointError
from offload.storage.checkpoint import Located, LocatedName
from offload.storage.files import LocalFile
from offload.storage.gguf_format import read_header
from offload.storage.gguf_names import first_split, model_sizes, suffix_of

_FILES_AT_ONCE = 16


@dataclass(frozen=True)
class GgufModel(LocatedName):
    """One of a folder's models, under a name that would open it."""

    size: int  # of all its splits


def list_quantizations(model: LocatedName, weight_filenames: list[str]) -> list[GgufModel]:
    """Returns the GGUF models that a name leaves to choose from, the smallest first. There are none
    if it names one file, or if the folder has one of `weight_filenames`."""
    folder, *named = model.located
    try:
        if any(named) or folder.find(weight_filenames):
            return []
        sizes = model_sizes(folder.list_files(".gguf"))
    except CheckpointError:  # Opening the model recovers from this, or explains it.
        return []
    return [
        GgufModel(model.name.rstrip("/") + suffix_of(each, sizes), Located(folder, gguf=each), size)
        for each, size in sorted(sizes.items(), key=lambda item: item[1])
    ]


@contextmanager
def fetched_headers(models: list[GgufModel]) -> Iterator[dict[GgufModel, CheckpointError]]:
    """Fetches the headers of one folder's models at once, so that opening them asks the Hub for
    next to nothing. Yields the error of each model with a header that cannot be read."""
    folder, by_filename = models[0].located.folder, {each.located.gguf: each for each in models}
    names = [each for each in folder.list_files(".gguf") if first_split(each) in by_filename]
    errors: dict[GgufModel, CheckpointError] = {}

    def fetch(name: str) -> None:
        try:
            if not isinstance(file := folder.open(name), LocalFile):
                read_header(file)
        except CheckpointError as error:
            errors.setdefault(by_filename[first_split(name)], CheckpointError(str(error)))

    with folder.keeping_headers():
        # This pool does not wait for its threads, so a stalled connection cannot hold up Ctrl-C.
        with ThreadPool(_FILES_AT_ONCE) as pool:
            pool.map(fetch, names, chunksize=1)
        yield errors
