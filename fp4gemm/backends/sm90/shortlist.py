"""Lets a few tilings serve many sizes, since each tiling is a kernel to compile."""

import numpy as np

# No size may take more than this times its best.
MOST_LOSS = 1.03
# Nor may sharing raise its work, padding and idle SMs included, to this times its products.
_MOST_WORK = 1.2


def shortlisted(us: np.ndarray, work: np.ndarray, kept: int) -> list[int]:
    """The tiling for each size, by a greedy set cover that starts from one. The arrays are [tiling, size]."""
    work_of_best = work[us.argmin(axis=0), range(us.shape[1])]
    lean = (work < _MOST_WORK) | (work <= work_of_best)
    losses, shortlist = np.where(lean, us / us.min(axis=0), np.inf), [kept]
    while (uncovered := (so_far := losses[shortlist].min(axis=0)) > MOST_LOSS).any():
        covered = (losses[:, uncovered] <= MOST_LOSS).sum(axis=1)
        total_loss = np.minimum(losses, so_far).sum(axis=1)
        shortlist.append(int(np.lexsort((total_loss, -covered))[0]))
    return [shortlist[best] for best in losses[shortlist].argmin(axis=0)]
