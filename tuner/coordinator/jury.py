"""The former names of parts of `vote.py`, for tests/tuner/test_vote.py and benchmarks/warm_parts.py.

Delete this file once those two import from `vote.py`.
"""

from tunepool.coordinator.vote import CHECK_TWICE, WINNER_CHECKS, CrossCheck, MajorityVote

AUDIT = WINNER_CHECKS
FULL_HEARING = CHECK_TWICE
Hearing = CrossCheck


class Jury(MajorityVote):
    """A Jury is a MajorityVote under its former names."""

    heard = MajorityVote.apply_cross_check
