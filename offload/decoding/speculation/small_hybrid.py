"""Draft tokens from a small model with recurrent layers or sparse attention."""

from offload.decoding.speculation.drafter import TreeRequest
from offload.decoding.speculation.small_model import ModelDrafter
from offload.decoding.speculation.tree import Node
from offload.kv_cache import caches
from offload.kv_cache.layers import GrowingLayer
from offload.kv_cache.snapshot import Snapshot
from offload.loading.drafting import DraftModel


class HybridDrafter(ModelDrafter):
    """It continues only its likeliest line. If the text leaves that, its states go back to a
    snapshot from before the line, and it reads the accepted tokens again."""

    def __init__(self, draft: DraftModel, vocabulary: int) -> None:
        self._snapshot = Snapshot(draft.ledger, draft.paid_snapshot_bytes)
        super().__init__(draft, vocabulary)

    def _set_up_fork(self, draft: DraftModel) -> None:
        super()._set_up_fork(draft)
        self._snapshot = Snapshot(draft.ledger)

    def forget(self) -> None:
        super().forget()
        self._snapshot.release()
        self._cache = caches.new_cache(self._model.config, keeps_windows=True)

    def begin(self, prompt: list[int]) -> None:
        self._settle()
        if self._read >= len(prompt) or prompt[: self._read] != self._text[: self._read]:
            self.forget()
        self._text = list(prompt)

    def grow(self, root: Node, request: TreeRequest) -> None:
        super().grow(root, request._replace(is_chain=True))

    def _begin_tree(self, root: Node) -> None:
        self._snapshot.take(self._cache)
        super()._begin_tree(root)

    def _keep(self, places: list[int]) -> int:
        drafted = len(self._places) - 1
        # The text's latest token must be left to read, since its logits start the next tree.
        if len(places) == drafted and self._read + drafted < len(self._text):
            return drafted
        if drafted:
            self._snapshot.restore()
            for layer in self._cache.layers:
                if isinstance(layer, GrowingLayer) and layer.held:
                    layer.take_back(drafted, self._read)
        return 0
