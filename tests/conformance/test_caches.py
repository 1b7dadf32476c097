import pytest

from vcore.testing import check_cache
from vcore_cache.first_block import FirstBlock


@pytest.mark.parametrize("cache", ["teacache", "first-block", FirstBlock])
def test_our_caches(cache):
    check_cache(cache)


CHANGE = 'relative_change(x, last["input"], ranks)'
BROKEN = {
    "unchanging input it was wrong": ("residual=out - x", "residual=out"),
    "Keep all state in what `start` returns": (
        "last: dict[str, Any] = {}",
        'last = vars(self).setdefault("last", {})',
        f"{CHANGE} < self.options.threshold",
        "step % 2",
    ),
    "KeyError: 'residual'": (f"may_skip and {CHANGE} < self.options.threshold", "step % 2"),
    "skipped no block": ("self.options.threshold", "0"),
    "with tokens by stream": ("input=x", "input=x.clone()"),
    "ranks would disagree": (CHANGE, 'relative_change(x, last["input"])'),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_cache_is_told_what_to_mend(scaffold, tiny, message):
    scaffold("cache", *BROKEN[message])
    with pytest.raises(AssertionError, match=f"the step cache sample: .*{message}"):
        check_cache("sample", checkpoint=tiny())
