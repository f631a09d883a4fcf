"""Opens the head that the `draft` option asks for, if it asks for one."""

import os

from offload.base.errors import UsageError
from offload.config import MTP, Options, PathName
from offload.loading.heads.beside import HeadFile, is_head_of
from offload.loading.heads.eagle_files import ARCHITECTURE, GgufEagle, open_stored_eagle
from offload.loading.heads.mtp import open_mtp_head
from offload.loading.options import hub_options
from offload.loading.source import GgufSource, Source
from offload.storage.checkpoint import locate, weight_filenames
from offload.storage.gguf_files import choose_gguf, read_gguf


def open_head(draft: PathName, target: Source, options: Options) -> Source | None:
    """Returns None if the draft is a model of its own. `options` are the draft's."""
    if os.fspath(draft) == MTP:
        if head := open_mtp_head(target, may_download=True):
            return head
        beside = ", nor an mtp-*.gguf for it beside it" if isinstance(target, GgufSource) else ""
        raise UsageError(
            f"{target.name} has no multi-token-prediction (MTP) head{beside}. Use a small model of "
            "the same family, or the draft 'ngram'."
        )
    folder, weights, filename, tag = locate(draft, hub_options(options))
    if not (filename or tag) and (weights or folder.find(weight_filenames(None, None))):
        return open_stored_eagle(folder, target, options)
    if not (filename := filename or choose_gguf(folder, tag, may_be_drafter=True)):
        return None
    file = read_gguf(folder, filename)
    if str(file.metadata.get("general.architecture")) == ARCHITECTURE:
        return GgufEagle(folder, filename, target, options)
    if isinstance(target, GgufSource) and is_head_of(target, file):
        return open_mtp_head(target, True, HeadFile(folder, filename))
    return None
