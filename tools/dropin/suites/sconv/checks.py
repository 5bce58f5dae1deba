"""The rows of `dropin check`."""

from ...problem import Case
from .cases import AcceptDrafts, Decode, DecodeMetadata, ExtendMetadata, GatherScatter, Prefill, SaveWindows, Update
from .dense import Dense, Step


def cases(on_gpu: bool) -> dict[str, Case]:
    """Real sizes on a GPU; sizes that the interpreter runs in a second without one."""
    lengths = (2048, 0, 1, 2, *range(100, 400, 37)) if on_gpu else (9, 0, 1, 2)
    batch, channels, length = (256, 6144, 1024) if on_gpu else (4, 48, 20)
    return {
        f"decode-metadata-b{batch}": DecodeMetadata(batch),
        f"extend-metadata-b{len(lengths)}": ExtendMetadata(lengths, mode=2),
        f"prefill-b{len(lengths)}-d{channels}": Prefill(lengths, channels=channels),
        f"update-b{len(lengths)}-d{channels}": Update(lengths, channels=channels),
        f"decode-b{batch}-d{channels}": Decode(batch, channels=channels),
        f"draft-windows-b{batch}-d{channels}": SaveWindows(batch, 4, channels=channels),
        f"accept-drafts-b{batch}-d{channels}": AcceptDrafts(batch, 4, channels=channels),
        f"gather-scatter-b{batch}-d{channels}": GatherScatter(batch, channels=channels),
        f"dense-train-2x{length}-d{channels}": Dense(2, channels, length),
        f"dense-step-b{batch}-d{channels}": Step(batch, channels, 1),
    }
