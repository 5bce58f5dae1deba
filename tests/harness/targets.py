"""The GPUs that every kernel must compile for, as `_runtime.Device` describes them."""

TARGETS = {
    "sm_80": ("cuda", "sm_80", 108, 166912),
    "sm_86": ("cuda", "sm_86", 84, 101376),
    "sm_89": ("cuda", "sm_89", 142, 101376),
    "sm_90": ("cuda", "sm_90", 132, 232448),
    "sm_100": ("cuda", "sm_100", 148, 232448),
    "sm_120": ("cuda", "sm_120", 170, 101376),
    "gfx942": ("hip", "gfx942", 304, 65536),
    "gfx950": ("hip", "gfx950", 256, 163840),
}
