import numpy as np

from sametoken.backends.sampling import SamplingMetadata, SamplingSettings, restricted


def test_a_mask_keeps_the_bits_of_allowed_scores_and_forbids_any_other():
    logits = np.float32([np.nan, np.inf, -np.inf, -0.0, 1e-45, 2.5] * 2)
    allowed, before = np.arange(12) < 6, logits.tobytes()
    scores = restricted(SamplingMetadata(0, SamplingSettings(), allowed=allowed), logits)
    assert scores.tobytes() == np.where(allowed, logits, np.float32(-np.inf)).tobytes()
    assert logits.tobytes() == before
